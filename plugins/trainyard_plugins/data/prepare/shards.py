"""Looks at shards of tokens without reading them through: their headers, and a few samples of each."""

import hashlib
import io
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from trainyard.config.schema import Config
from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard.host.hub import tokenizer_name
from trainyard.plan.data import SMALL_BYTES, DataFacts, Notice
from trainyard.plan.streams import Shard
from trainyard.plan.token_files import HEAD_BYTES, NPY_MARK, index_from, read_header
from trainyard_plugins.data.prepare.readers.arrays import npy_header
from trainyard_plugins.data.prepare.summary import Streams, Tokens, digest_of
from trainyard_plugins.data.rows import FETCHERS, TOKEN
from trainyard_plugins.data.shard_files import ShardFile, close_files
from trainyard_plugins.data.streams import Piece, ShardWords
from trainyard_plugins.data.tokenizers import Tokenizer, load_tokenizer

SAMPLES, SAMPLE_TOKENS = 4, 4096  # of each shard. Changing them changes its digest
HEADER_BYTES = 4096
SEARCHED_TOKENS = 1 << 16  # for the start of a document, where the held-out end of a shard would begin
TELLING_TOKENS = 1 << 14  # with no end among so many, the end token is likely another


@dataclass
class _Seen:
    piece: Piece
    stated_end: int | None
    is_whole: bool
    digest: str
    largest: int
    samples: list[tuple[int, np.ndarray]]  # each with the place of its first token


def survey_shards(config: Config, facts: DataFacts) -> Streams:
    data, seen_at = config.data, time.time()
    tokenizer = load_tokenizer(tokenizer_name(config), data.added_tokens)
    close_files()
    with ThreadPoolExecutor(FETCHERS) as pool:
        groups = []
        for shards in facts.shards:
            is_small = sum(shard.tokens.size for shard in shards) <= SMALL_BYTES
            groups.append(list(pool.map(partial(_look, data=data, tokenizer=tokenizer, whole=is_small), shards)))
        end_token = _end_token(data, tokenizer, [seen for group in groups for seen in group])
        streams = Streams(
            facts=facts,
            vocab=tokenizer.vocab,
            train=[],
            held_out=[],
            lengths=[],
            longest=0,
            end_token=end_token,
            seen_at=seen_at,
        )
        for number, group in enumerate(groups):
            is_source = number < len(facts.sources)
            fraction = data.eval_fraction if is_source else 0
            own, held_out = _divided(
                streams, group, list(pool.map(partial(_documents, end_token=end_token, fraction=fraction), group))
            )
            (streams.train if is_source else streams.held_out).append(own)
            if fraction:
                streams.held_out.append(held_out)
    close_files()
    return streams


def _look(shard: Shard, data: Data, tokenizer: Tokenizer, whole: bool) -> _Seen:
    piece, stated_end = _piece(shard, data.token_dtype)
    reader, size = ShardWords(piece, None, 0), piece.tokens
    if whole or size <= SAMPLES * SAMPLE_TOKENS:
        samples = [(0, reader.tokens(0, size))] if size else []
    else:
        firsts = (number * (size - SAMPLE_TOKENS) // (SAMPLES - 1) for number in range(SAMPLES))
        samples = [(first, reader.tokens(first, SAMPLE_TOKENS)) for first in firsts]
    digest, largest = hashlib.sha256(str(size).encode()), 0
    # `bytes` also stands for no tokenizer at all. The resolver then compares the tokens with the model.
    vocab = int(TOKEN) if tokenizer.name == "bytes" else tokenizer.vocab
    for first, tokens in samples:
        low, high = int(tokens.min()), int(tokens.max())
        if low < 0 or high >= vocab:
            raise Refused(
                f"{shard.tokens.name}: token {low if low < 0 else high} is not in the vocabulary of {tokenizer.name}. "
                "Name the tokenizer that made the file in data.tokenizer, and check data.token_dtype."
            )
        digest.update(tokens.astype("<u4").tobytes())
        digest.update(reader.starts(first, tokens).astype("<i8").tobytes())
        largest = max(largest, high)
    return _Seen(piece, stated_end, len(samples) <= 1, digest.hexdigest(), largest, samples)


def _piece(shard: Shard, named_dtype: str | None) -> tuple[Piece, int | None]:
    """Returns all of its tokens, and the end token that its header stands for."""
    name, size, _ = shard.tokens
    start, offset, stated, end_token, index = ShardFile(shard.tokens).read(0, HEADER_BYTES), 0, None, None, None
    if shard.idx:
        index_file = ShardFile(shard.idx)
        found = index_from(index_file.read(0, HEAD_BYTES), shard.idx.size, shard.idx.name)
        dtype, last = np.dtype(found.dtype).newbyteorder("<"), found.sequences - 1
        length = index_file.read(HEAD_BYTES + 4 * last, 4) if found.sequences else b""
        pointer = index_file.read(HEAD_BYTES + 4 * found.sequences + 8 * last, 8) if found.sequences else b""
        stated = int.from_bytes(pointer, "little") // dtype.itemsize + int.from_bytes(length, "little")
        index = (shard.idx, found.sequences, found.documents)
    elif start.startswith(NPY_MARK):
        stream = io.BytesIO(start)
        shape, dtype = npy_header(name, stream)
        if len(shape) != 1:
            raise Refused(f"{name} has the shape {shape}. Only flat arrays are read from a store: copy it to a disk.")
        offset, stated = stream.tell(), shape[0]
    elif header := read_header(start):
        dtype = np.dtype(header.dtype).newbyteorder("<")
        offset, stated, end_token = header.size, header.tokens, header.end_token
    elif named_dtype:
        dtype = np.dtype(named_dtype).newbyteorder("<")
    else:
        raise Refused(f"{name} does not say how wide its tokens are. Set data.token_dtype=uint16 or uint32.")
    tokens, rest = divmod(size - offset, dtype.itemsize)
    if stated is None and rest:
        raise Refused(f"{name} ends part-way through its tokens. Copy it again, or check data.token_dtype.")
    if stated is not None and (rest or tokens != stated):
        fault = "has more tokens than it should" if tokens > stated else "ends part-way through its tokens"
        raise Refused(f"{name} {fault}: its {'.idx file' if index else 'header'} has {stated:,}. Copy it again.")
    return Piece(shard.tokens, 0, tokens, dtype.str, offset, index), end_token


def _end_token(data: Data, tokenizer: Tokenizer, shards: Sequence[_Seen]) -> int | None:
    """Under `bytes`, shards with larger tokens are another tokenizer's, in which its end token is a word."""
    flat = [seen for seen in shards if not seen.piece.idx]
    if data.end_token is not None or not flat:
        return data.end_token
    is_theirs = max(seen.largest for seen in flat) < tokenizer.vocab
    stated = dict.fromkeys(seen.stated_end for seen in flat if seen.stated_end is not None)
    likely = [*(tokenizer.closing if is_theirs else ()), *stated]
    found = (token for token in likely if any((tokens == token).any() for seen in flat for _, tokens in seen.samples))
    return next(found, likely[0] if likely else None)


def _documents(seen: _Seen, end_token: int | None, fraction: float) -> tuple[list[int], int, int]:
    """Returns the sampled documents' lengths, the number of their ends, and where the held-out tokens begin."""
    reader, size, lengths, ends = ShardWords(seen.piece, end_token, 0), seen.piece.tokens, [], 0
    for first, tokens in seen.samples:
        starts = reader.starts(first, tokens)
        lengths += np.diff([0, *starts[starts > 0], len(tokens)]).tolist()
        ends += int((starts > 0).sum())
    cut = size - round(fraction * size)
    if cut < size:
        first = max(0, cut - SEARCHED_TOKENS // 2)
        starts = reader.starts(first, reader.tokens(first, min(SEARCHED_TOKENS, size - first))) + first
        near = starts[(starts > 0) & (abs(starts - cut) <= size - cut)]
        cut = int(near[abs(near - cut).argmin()]) if len(near) else cut
    return lengths, ends, cut


def _divided(
    streams: Streams, group: Sequence[_Seen], found: Sequence[tuple[list[int], int, int]]
) -> tuple[Tokens, Tokens]:
    own, held_out, sampled = Tokens(), Tokens(), 0
    for seen, (lengths, ends, cut) in zip(group, found, strict=True):
        piece, looked_at = seen.piece, sum(lengths)
        documents = piece.idx[2] - 1 if piece.idx else 1 + ends * piece.tokens // max(1, looked_at)
        kept = max(1, round(documents * cut / max(1, piece.tokens)))
        own.add(piece._replace(tokens=cut), digest_of(seen.digest, cut), kept)
        held_out.add(
            piece._replace(first=cut, tokens=piece.tokens - cut), digest_of(seen.digest, cut), max(1, documents - kept)
        )
        own.counts.largest_token = max(own.counts.largest_token, seen.largest)
        streams.lengths += lengths
        sampled += 0 if piece.idx else looked_at
        if not seen.is_whole:
            streams.stamps |= {file[0]: file[2] for file in (piece.file, *(piece.idx or ())[:1])}
    streams.longest = max([streams.longest, *streams.lengths])
    own.counts.records, held_out.counts.records = own.documents, held_out.documents
    if sampled >= TELLING_TOKENS and not any(ends for _, ends, _ in found):
        looked_for = "the shards" if streams.end_token is None else f"the shards by token {streams.end_token}"
        own.counts.note(Notice.NO_END_TOKEN, looked_for, group[0].piece.file[0])
    return own, held_out
