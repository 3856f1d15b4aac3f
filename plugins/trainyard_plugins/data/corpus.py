import shutil, uuid, hashlib
from pathlib import Path
import numpy as np
from trainyard.resolver.facts.hub import tokenizer_name
from trainyard.storage import write_json
from trainyard_plugins.data.rows import *
from trainyard_plugins.data.tokenizers import load_tokenizer
class Corpus(Rows):
    def __init__(self, plan):
        super().__init__(Path(plan.data.folder, "train.bin"), plan.config.data.seq_len)
    @staticmethod
    def prepare(config, facts):
        t = load_tokenizer(tokenizer_name(config))
        w = np.concatenate([t.encode([f.read_text()])[0] for f in facts.files]).astype(WORD) | COUNTED
        n = config.data.seq_len
        rows = np.lib.stride_tricks.sliding_window_view(w, n + 1)[::n].copy()
        facts.cache_folder.mkdir(parents=True, exist_ok=True)
        rows.tofile(facts.cache_folder / "train.bin")
        write_json(facts.cache_folder / "summary.json", {"data": {"samples": len(rows), "vocab": t.vocab, "digest": hashlib.sha256(rows).hexdigest()}})
