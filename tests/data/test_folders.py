"""Nothing in a folder or a table is passed over, merged or misread without a word."""

import csv
import gzip
import io
import json

import pytest

from tests.data.preparing import chat, corpus_of, learned, plan_of, refusal, report_for, spelt, write_lines
from trainyard.launch.start import write_plan
from trainyard.runs.folder import RunFolder
from trainyard_plugins.data.prepare import readers

TEXTS = ['"Wait, he said', "a plain row", 'and left."', '"Hi" she said', '6" nails']


def texts_of(path, *overrides):
    return spelt(learned(corpus_of("text", path, "data.packing=false", *overrides, seq_len=64))).split("$")[:-1]


def errors_of(kind, path, *overrides):
    return {finding.rule: finding.message for finding in report_for(kind, path, *overrides).errors}


@pytest.mark.parametrize("rows", [TEXTS, TEXTS[:3]], ids=["unpaired", "paired-over-rows"])
def test_a_plain_tsv_keeps_its_rows_and_its_quotes(tmp_path, rows):
    (path := tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(rows)))

    assert texts_of(path) == [text[1:] for text in rows]  # a document's first token is not learned
    assert "quoted-cells" not in errors_of("text", path)


@pytest.mark.parametrize("columns", [["text"], ["id", "text"], ["text", "id"]])
@pytest.mark.parametrize("more", [[], ["two\nlines", "a\ttab"]])
def test_a_quoted_tsv_is_read_as_it_was_written(tmp_path, columns, more):
    writer = csv.DictWriter(text := io.StringIO(), columns, delimiter="\t", extrasaction="ignore")
    writer.writeheader()
    writer.writerows({"id": 1, "text": row} for row in TEXTS + more)
    (path := tmp_path / "a.tsv.gz").write_bytes(gzip.compress(text.getvalue().encode()))

    assert texts_of(path) == [row[1:] for row in TEXTS + more]
    assert "quoted-cells" not in errors_of("text", path)


def test_a_tsv_that_can_be_read_both_ways_says_so(tmp_path):
    (path := tmp_path / "a.tsv").write_text("text\n" + "".join(f"{text}\n" for text in TEXTS[:3]))

    assert "a.tsv:2" in errors_of("text", path)["quoted-cells"]
    assert texts_of(path, "data.quoted=false") == [text[1:] for text in TEXTS[:3]]
    assert "quoted-cells" not in errors_of("text", path, "data.quoted=true")


def test_linked_folders_are_read_once_each(tmp_path):
    for name in ("data/inner", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.txt").write_text(name)
    for link, target in {"far": "elsewhere", "far-again": "elsewhere", "near": "data/inner", "up": "."}.items():
        (tmp_path / "data" / link).symlink_to(tmp_path / target)

    assert texts_of(tmp_path / "data") == ["lsewhere", "ata/inner"]


def test_a_file_that_its_name_hides_is_named(tmp_path):
    write_lines(tmp_path / "a.jsonl", [chat("q", "a")])
    write_lines(tmp_path / "more.txt", [{"text": "words " * 9}])
    (tmp_path / "README.md").write_text("About this data.")

    assert errors_of("chat", tmp_path)["files-passed-over"].startswith("1 file(s)")
    assert "more.txt starts with a JSON record" in errors_of("text", tmp_path / "more.txt")["files-passed-over"]


def test_the_txt_that_an_editor_adds_changes_no_format(tmp_path):
    assert texts_of(write_lines(tmp_path / "a.jsonl.txt", [{"text": "words"}])) == ["ords"]


@pytest.mark.parametrize("path", [".", "**/*"])
def test_a_run_inside_the_data_is_no_part_of_it(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text("words " * 99)
    plan = plan_of("text", path, "run.dir=runs/one")

    write_plan(plan, RunFolder("runs/one"))

    assert plan_of("text", path, "run.dir=runs/one").data == plan.data
    assert "run.dir is the data's own folder" in refusal("text", ".", "run.dir=.")


def test_a_record_beyond_the_limit_is_refused_before_it_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MOST_CHARACTERS", 3_000_000)
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"text": "fine"}) + '\n{"text": "' + "a" * 9_000_000)

    assert "a.jsonl:2: this record has more than 3,000,000 characters" in refusal("text", path)
