"""explain, the reference pages, the JSON Schema and completion all come from the schema and the rules."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from tools import deepspeed_keys, reference
from trainyard.cli.completion import candidates
from trainyard.config.schema import KEYS
from trainyard.config.settings import nest
from trainyard.resolver.deepspeed import known, policy
from trainyard.resolver.rules.built_in import RULES


def test_the_reference_pages_are_current():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "Run: make docs"


@pytest.mark.slow
def test_the_deepspeed_key_list_is_current():
    assert known.KEY_LIST.read_text() == deepspeed_keys.generate(), "Run: python tools/deepspeed_keys.py"


def test_the_hatch_lists_only_keys_that_deepspeed_has():
    for name in (*policy.TUNING, *policy.OWNED, *policy.INERT):
        assert name in known.known_keys() or known.is_block(name)


def test_every_rule_has_its_own_name_a_reason_and_real_keys():
    assert len({rule.name for rule in RULES}) == len(RULES)
    for rule in RULES:
        assert rule.reason and set(rule.keys) <= set(KEYS), rule.name


def test_everything_can_be_explained(cli):
    for name, words in [*((r.name, r.reason) for r in RULES), *((k.name, k.info.doc) for k in KEYS.values())]:
        code, text, _ = cli("explain", name)
        assert code == 0 and "".join(words.split()) in "".join(text.split())
    listed = {entry["rule"] for entry in json.loads(cli("explain", "--json")[1])["rules"]}
    assert listed == {"unreadable-config", *(rule.name for rule in RULES)}
    assert "bf16" in cli("explain", "precision")[1]


def test_explain_suggests(cli):
    assert cli("explain", "paralel.tp")[::2] == (
        2,
        "error: There is no rule or key paralel.tp. Did you mean parallel.tp? `trainyard explain` lists them.\n",
    )


@pytest.mark.parametrize(
    ("values", "valid"),
    [
        (json.loads(json.dumps({name: key.default for name, key in KEYS.items()})), True),
        ({"defaults": [{"model": "tiny"}], "train.steps": "${oc.env:STEPS}", "optimizer.lr": "1e-4"}, True),
        ({"train.stpes": 1}, False),
        ({"sharding.stage": 4}, False),
        ({"precision.level": "O3"}, False),
        ({"optimizer.betas": [0.9]}, False),
    ],
)
def test_the_json_schema(cli, values, valid):
    schema = json.loads(cli("schema")[1])
    jsonschema.Draft7Validator.check_schema(schema)

    assert jsonschema.Draft7Validator(schema).is_valid(nest(values)) == valid


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("trainyard che", ["check"]),
        ("trainyard check parallel.t", ["parallel.tp="]),
        ("trainyard check precision=f", ["precision=fp16", "precision=fp32"]),
        ("trainyard check precision.level=", ["precision.level=O1", "precision.level=O2"]),
        ("trainyard check cluster.gpu=h1", [f"cluster.gpu=h100_{kind}" for kind in ("80gb", "nvl_94gb", "pcie_80gb")]),
        ("trainyard plan --to", ["--top"]),
        ("trainyard explain tp-divides-k", ["tp-divides-kv-heads"]),
        ("trainyard check --config-dir ", []),
        ("trainyard import ", []),
    ],
)
def test_completion_candidates(line, expected):
    assert candidates(line) == expected


def test_bash_completes_an_option_from_the_users_folder(cli, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "team.yaml").touch()
    line = "trainyard check --config-dir . experiment=te"
    script = f'{cli("completion", "bash")[1]}COMP_LINE="{line}" COMP_POINT={len(line)}; _trainyard; echo "$COMPREPLY"'
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    result = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True)

    assert result.stdout == b"team \n"
