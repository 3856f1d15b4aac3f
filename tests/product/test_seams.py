"""The checks of `make lint` can fail."""

from tools.seams import forbidden_words, import_cycles


def test_a_task_in_the_trainer_and_a_scheduler_in_a_command_are_found(tmp_path):
    files = {
        "plugins/trainyard_plugins/training/a.py": "repair()\nif isinstance(batch, PairBatch):\n",
        "launcher/trainyard/cli/b.py": "kind = 'slurm'\nreward = 1\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)

    assert [line.split()[0] for line in forbidden_words(tmp_path)] == [
        f"{name}:{n}:" for name, n in zip(files, (2, 1), strict=True)
    ]


def test_a_cycle_behind_a_local_import_is_found(tmp_path, monkeypatch):
    (package := tmp_path / "round").mkdir()
    for name, text in {"__init__": "", "a": "import round.b", "b": "def f():\n    import round.a"}.items():
        (package / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)

    (cycle,) = import_cycles("round")

    assert "round.a" in cycle and "round.b" in cycle
