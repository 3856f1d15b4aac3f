"""A file's own description counts: a shard's header, Megatron's index, and the tokens that open a text."""

import struct

import numpy as np
import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from tests.data.preparing import corpus_of, everything, refusal, shown, write_lines

TEXTS = [b"The tide is low.", b"The wind ", b"is west."]


def tokens(text, dtype):
    return np.frombuffer(text, np.uint8).astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("header", "dtype"),
    [
        (struct.pack("<256i", 20240520, 1, 16, *[0] * 253), "<u2"),
        (struct.pack("<256i", 20240801, 7, 16, *[0] * 253), "<u4"),
        (b"LITPKDS" + struct.pack("<QBQ", 1, 8, 16), "<u2"),
    ],
    ids=["llm.c", "llm.c-llama", "litgpt"],
)
def test_a_header_is_read_and_not_learned(tmp_path, header, dtype):
    (path := tmp_path / "shard.bin").write_bytes(header + tokens(TEXTS[0], dtype))
    assert shown("tokens", path) == (["T[he tide is low.]"], "")

    path.write_bytes(path.read_bytes()[:-4])
    assert "its header has 16" in refusal("tokens", path)


@pytest.fixture
def megatron(tmp_path):
    """Two documents, of which the second has two sentences."""
    (tmp_path / "sea_text_document.bin").write_bytes(tokens(b"".join(TEXTS), "<i4"))
    index = struct.pack("<9sQBQQ3i3q3q", b"MMIDIDX", 1, 4, 3, 3, *map(len, TEXTS), 0, 64, 100, 0, 1, 3)
    (tmp_path / "sea_text_document.idx").write_bytes(index)
    return tmp_path / "sea_text_document"


@pytest.mark.parametrize("named", ["{}", "{}.bin", "{}.idx", "{}*", "{.parent}"])
def test_an_index_gives_the_width_and_the_documents(megatron, named):
    assert shown("tokens", named.format(megatron)) == (["T[he tide is low.]", "T[he wind is west.]"], "")


def test_an_index_that_does_not_fit_is_refused(megatron):
    assert "holds int32" in refusal("tokens", megatron, "data.token_dtype=uint16")
    megatron.with_suffix(".bin").write_bytes(bytes(400))
    assert "more tokens than" in refusal("tokens", megatron)
    megatron.with_suffix(".idx").write_bytes(b"MMIDIDX")
    assert "sea_text_document.idx is damaged" in refusal("tokens", megatron)


def test_a_text_opens_with_all_the_tokens_that_transformers_gives_it(tmp_path, make_tokenizer):
    folder = make_tokenizer()
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    opening = [("<|endoftext|>", 0), ("<|start|>", 1)]
    backend.post_processor = processors.TemplateProcessing("<|endoftext|> <|start|> $A", special_tokens=opening)
    backend.save(str(folder / "tokenizer.json"))
    expected = AutoTokenizer.from_pretrained(folder)("The tide").input_ids

    corpus = corpus_of("text", write_lines(tmp_path / "a.jsonl", [{"text": "The tide"}]), f"data.tokenizer={folder}")

    assert everything(corpus)["input_ids"][0, : len(expected)].tolist() == expected and expected[:2] == [0, 1]
