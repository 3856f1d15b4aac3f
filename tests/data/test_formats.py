"""The same records give the same tokens however they are saved, and a broken one is named by file and line."""

import bz2
import csv
import gzip
import io
import json
import lzma

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from xopen import xopen

from tests.data.preparing import corpus_of, learned, plan_of, refusal, report_for, spelt, write_lines
from trainyard_plugins.data.prepare.readers.json_values import BLOCK_CHARACTERS

TEXTS = ['She said "déjà vu", twice; then left.', "Two\nlines | and a\ttab", "你好, world"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
UNPACKED = "data.packing=false"


def table(separator=",", header=("id", "text")):
    writer = csv.writer(out := io.StringIO(), delimiter=separator, lineterminator="\n")
    writer.writerows([header, *([number, text][-len(header) :] for number, text in enumerate(TEXTS))])
    return out.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), out := io.BytesIO(), row_group_size=2)
    return out.getvalue()


def zstd(text):
    out = io.BytesIO()
    with xopen(out, "wb", format="zst", threads=0) as packing:
        packing.write(text.encode())
    return out.getvalue()


def saved(folder, name, content):
    (path := folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


FORMS = {
    "clean.jsonl": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-unmarked.jsonl": LINES.encode("utf-16-be"),
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "cased.JSONL": LINES.replace('"text"', '"Text "'),
    "lines.json": LINES,
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
    "indented-array.jsonl": json.dumps(RECORDS, indent=2),
    "indented-records.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "joined.jsonl": LINES.replace("\n", "", 1).replace("\n", "\n\ufeff"),
    "spare-comma.json": json.dumps(RECORDS)[:-1] + ",]",
    "odd-numbers.json": json.dumps([{"score": float("nan"), "id": 2**70, "text": text} for text in TEXTS]),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS, "count": 3}),
    "not-wrapped.json": "\n".join(json.dumps({"text": text, "items": [{"a": 1}]}) for text in TEXTS),
    "zipped.jsonl.gz": gzip.compress(LINES.encode("utf-16")),
    "zipped-unnamed.jsonl": gzip.compress(LINES.encode()),
    "zipped.jsonl.bz2": bz2.compress(LINES.encode()),
    "zipped.jsonl.xz": lzma.compress(LINES.encode()),
    "zipped.jsonl.zst": zstd(LINES),
    "zipped.json.zst": zstd(json.dumps(RECORDS, indent=2)),
    "unpacked.jsonl.gz": LINES,
    "comma.csv": table(),
    "semicolon.csv": table(";").replace("\n", "\r\n").encode("utf-8-sig"),
    "pipe.csv": table("|", ("ID", "TEXT")),
    "tab.tsv": table("\t").encode("utf-16"),
    "titled.csv": "sep=;\nAn export\n\n" + table(";") + ";\n",
    "bar-in-a-name.csv": table(header=("id|key", "text")),
    "one-column.csv": table(header=("text",)),
    "table.parquet": parquet(RECORDS),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_clean_tokens(tmp_path, name):
    corpus = corpus_of("text", saved(tmp_path, name, FORMS[name]), UNPACKED)

    assert learned(corpus) == [token for text in TEXTS for token in [*text.encode(), 256][1:]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_long_text_file_is_one_document_in_any_encoding(tmp_path, encoding):
    text = "Voilà, a line of text.\n\n" * 4000
    path = saved(tmp_path, "book.txt", text.replace("\n", "\r\n").encode(encoding))

    assert spelt(learned(corpus_of("text", path, UNPACKED, seq_len=512))) == text[1:] + "$"


def test_records_that_straddle_the_read_window_are_whole_and_keep_their_lines(tmp_path):
    texts = ["a" * (BLOCK_CHARACTERS - 5000), *(f"{n} é" * 300 for n in range(20)), "b " * BLOCK_CHARACTERS]
    path = saved(tmp_path, "big.json", "".join(json.dumps({"text": text}) + "\n" for text in texts))

    assert spelt(learned(corpus_of("text", path, UNPACKED, seq_len=2048))) == "".join(t[1:] + "$" for t in texts)
    assert f"{path}:23:" in refusal("text", saved(tmp_path, path.name, path.read_text() + "{oops}\n"))


BROKEN = {
    "cut.jsonl": (LINES + '{"text": "cut', "cut.jsonl:4: this record is not valid JSON"),
    "brace.jsonl": ('\n{"text": "a"\n' + LINES, "brace.jsonl:2: this record is not valid JSON"),
    "cut.json": ('[\n{"text": "a"},\n', "cut.json:3: the file ends inside its list"),
    "comma.json": ('[{"text": "a"}\n{"text": "b"}]', "comma.json:2: this is not valid JSON: a comma"),
    "quote.json": ('[\n{"text": "a"},\n{"text": "say "hi""}]', "quote.json:3: this record is not valid JSON"),
    "field.json": ('[\n{"text": "a"},\n{\n"words": "b"}]', "field.json:3: there is no field text"),
    "latin.json": (f'[\n"{"a" * 2 * BLOCK_CHARACTERS}",\n"é"]'.encode("cp1252"), "latin.json:3: this is not UTF-8"),
    "field.jsonl": (LINES + '{"words": "a"}', "field.jsonl:4: there is no field text"),
    "chat.jsonl": ('{"messages": []}', "or use data=chat"),
    "number.jsonl": (LINES + '{"text": [5]}', "number.jsonl:4: [5] is not text"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "surrogate.jsonl:1: '\\ud83d' is half of a character"),
    "latin.txt": ("one\ntwo\ndéjà\n".encode("cp1252") * 9, "latin.txt:3: this is not UTF-8"),
    "cells.csv": (table() + "3,a,b\n", "cells.csv:6: this row has 3 cell(s)"),
    "quote.csv": (table() + '3,"open\n4,b\n', "quote.csv:6: the quotes in this row"),
    "header.csv": ("id,type,words\n1,text,Hello\n", "header.csv:1: in the header there is no field text"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode() * 9)[:-20], "cut.jsonl.gz is damaged"),
    "cut.jsonl.zst": (zstd(LINES)[:-9], "cut.jsonl.zst is damaged"),
    "scrambled.jsonl.gz": (gzip.compress(LINES.encode())[:12] + b"\xff" * 99, "scrambled.jsonl.gz is damaged"),
    "cut.parquet": (parquet(RECORDS)[:-20], "cut.parquet is damaged"),
    "number.parquet": (parquet([{"text": 1}]), "number.parquet: row 1: 1 is not text"),
    "sheet.xlsx": (b"PK\x03\x04" + bytes(99), "a zip archive or a spreadsheet"),
    "empty.txt": ("", "empty.txt is empty"),
    "blank.txt": (" \n" * 50, "It is empty"),
    "header-only.csv": ("id,text\n", "It is empty"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_place_and_cause(tmp_path, name):
    content, expected = BROKEN[name]

    assert expected in refusal("text", saved(tmp_path, name, content))


def test_another_column_and_encoding_can_be_named(tmp_path):
    path = saved(tmp_path, "old.csv", "text;Satz\nno;Grüße\n".encode("cp1252"))

    assert spelt(learned(corpus_of("text", path, UNPACKED, "data.column=satz", "data.encoding=cp1252"))) == "rüße$"
    assert "not the name of a text encoding" in refusal("text", path, "data.encoding=zip")


def test_a_reading_option_that_no_file_needs_is_reported(tmp_path):
    report = report_for("text", saved(tmp_path, "a.txt", "text " * 200), "data.column=body")

    assert [finding.keys[0] for finding in report.findings if finding.rule == "data-option-unused"] == ["data.column"]


def test_a_folder_a_glob_and_a_list_give_the_same_rows(tmp_path):
    (tmp_path / "part").mkdir()
    files = [write_lines(tmp_path / "a.jsonl", RECORDS[:1]), write_lines(tmp_path / "part" / "b.jsonl", RECORDS[1:])]
    for name in ("README.md", ".hidden.jsonl"):
        saved(tmp_path, name, "not data")

    digests = {plan_of("text", path).data.digest for path in (tmp_path, tmp_path / "**" / "*.jsonl", files)}

    assert digests == {plan_of("text", saved(tmp_path, "whole.jsonl", LINES)).data.digest}


def test_missing_data_is_refused(tmp_path):
    (tmp_path / "nothing").mkdir()
    path = saved(tmp_path, "train.jsonl", LINES)

    assert "Did you mean train.jsonl?" in refusal("text", tmp_path / "trian.jsonl")
    assert "No file matches" in refusal("text", tmp_path / "*.csv")
    assert "nothing is empty" in refusal("text", tmp_path / "nothing")
    assert "no file or folder" in refusal("text", path, f"data.eval_path={tmp_path}/held.jsonl")


TOKENS = np.arange(34).reshape(2, 17)


def test_pre_tokenised_files_of_each_format(tmp_path):
    records = [{"input_ids": row} for row in TOKENS.tolist()]
    np.save(tmp_path / "rows.npy", TOKENS.astype(np.int16))
    by_record = [
        tmp_path / "rows.npy",
        write_lines(tmp_path / "records.jsonl", records),
        write_lines(tmp_path / "lists.jsonl", TOKENS.tolist()),
        saved(tmp_path, "records.parquet", parquet(records)),
    ]
    np.save(tmp_path / "flat.npy", TOKENS.ravel())
    TOKENS.astype("<u2").tofile(tmp_path / "flat.bin")

    for path in by_record:
        assert learned(corpus_of("tokens", path, UNPACKED)) == TOKENS[:, 1:].ravel().tolist()
    assert learned(corpus_of("tokens", tmp_path / "flat.npy")) == list(range(1, 34))
    assert learned(corpus_of("tokens", tmp_path / "flat.bin", "data.token_dtype=uint16")) == list(range(1, 34))
    assert "data.token_dtype" in refusal("tokens", tmp_path / "flat.bin")


def test_labels_and_attention_mask_are_honoured(tmp_path):
    record = {"input_ids": [0, 0, 5, 6, 7, 8], "labels": [0, 0, 5, -100, 7, 8], "attention_mask": [0, 0, 1, 1, 1, 1]}

    assert learned(corpus_of("tokens", write_lines(tmp_path / "a.jsonl", [record]))) == [7, 8]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"input_ids": [1, -2]}, "a.jsonl:1: token -2"),
        ({"input_ids": [1, 2.5]}, "must be a list of whole numbers"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, "Do not shift"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 tokens and 1 labels"),
        ({"input_ids": [1, 300] * 20}, "holds token 300, and the model's vocabulary has 257"),
    ],
)
def test_bad_tokens_are_refused(tmp_path, record, expected):
    assert expected in refusal("tokens", write_lines(tmp_path / "a.jsonl", [record]))
