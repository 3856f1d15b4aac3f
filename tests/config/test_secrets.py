"""No secret is stored or shown, whether it came from ${oc.env:...} or was typed out."""

import json

import pytest

from tests.resolver.asking import check, found
from tests.resolver.test_properties import REMOTE
from tests.support.commands import succeeded, trainyard
from tests.support.plans import SMALL
from tests.support.scene import SECRET, files_that_hold, with_secret
from trainyard.config.schema import KEYS
from trainyard.errors import Refused
from trainyard.resolver.checker import Checker

pytestmark = pytest.mark.usefixtures("machine")
REFERENCE = "${oc.env:MY_TOKEN}"


@pytest.fixture(autouse=True)
def secret(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_TOKEN", SECRET)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["data=text cluster=ssh", "data=chat data.path=x cluster=slurm precision=bf16"])
def test_no_key_gives_its_value_away(setting):
    checker = Checker()
    for name in KEYS.keys() - set(REMOTE):
        report = checker.check([*setting.split(), f"{name}={REFERENCE}"])

        assert SECRET not in json.dumps([report.to_json(), report.fix]), name


@pytest.mark.parametrize(
    ("value", "overrides"),
    [
        (f"./{SECRET}//model/", f"model=hf model.path={REFERENCE}"),
        (f"{SECRET}/data/", f"data=text data.path={REFERENCE}/train.txt"),
        (f"[ok,'{SECRET} ']", f"cluster=ssh cluster.hosts=${{oc.decode:{REFERENCE}}}"),
        (SECRET, f"run.dir=${{{REFERENCE}}}"),
        (SECRET, f"run.dir=${{oc.env:{REFERENCE}}}"),
        (SECRET, f"cluster.env.A={REFERENCE} train.init_from=${{cluster.env.A}}"),
    ],
)
@pytest.mark.parametrize("command", ["check", "plan", "sweep"])
def test_nor_does_one_that_was_changed_on_its_way(cli, monkeypatch, command, value, overrides):
    monkeypatch.setenv("MY_TOKEN", value)

    code, output, errors = cli(command, *overrides.split())

    assert code == 2
    assert SECRET not in output + errors


def test_a_short_value_is_hidden_where_it_is_the_subject_and_nowhere_else(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "3")

    report = check(f"optimizer.kind={REFERENCE} train.profile_step=4 train.steps=3")

    assert found(report, "unknown-plugin").message.startswith(f"No plugin named {REFERENCE} is")
    assert "ends at step 3" in found(report, "profile-step").message


def test_an_error_after_the_check_shows_the_reference():
    check(f"cluster.env.A={REFERENCE}")

    assert str(Refused(f"https://me:{SECRET}@host refused")) == f"https://me:{REFERENCE}@host refused"


HUB_TOKEN = "hf_" + "aB3" * 12
PASSWORD = "hunter2"


@pytest.mark.parametrize(
    ("override", "typed", "variable"),
    [
        (f"cluster.env.HF_TOKEN={HUB_TOKEN}", HUB_TOKEN, "HF_TOKEN"),
        ("cluster.env.WANDB_API_KEY=0123456789abcdef", "0123456789abcdef", "WANDB_API_KEY"),
        ("cluster.env.OPENAI_KEY=0123456789abcdef", "0123456789abcdef", "OPENAI_KEY"),
        (f"cluster.env={{DB_PASSWORD:{PASSWORD}}}", PASSWORD, "DB_PASSWORD"),
        (f"cluster.env.DB_PASSWORD={PASSWORD},other", PASSWORD, "DB_PASSWORD"),
        (f"cluster.env.DB_PASSWORD='{PASSWORD}", PASSWORD, "DB_PASSWORD"),
        (f"cluster.env.DB_PASSWORD=${{oc.env:UNSET,{PASSWORD}}}", PASSWORD, "DB_PASSWORD"),
        (f"cluster.env.ANY={SECRET}", SECRET, "MY_TOKEN"),
        (f"cluster.env.ANY={HUB_TOKEN}", HUB_TOKEN, "MY_SECRET"),
        (f"cluster.setup=['export DB_PASSWORD={PASSWORD}']", PASSWORD, "DB_PASSWORD"),
        ("cluster.setup=['hf auth login --token 0123456789']", "0123456789", "TOKEN"),
        (f"cluster.setup=['wandb login {'a1' * 20}']", "a1" * 20, "WANDB_API_KEY"),
        ("cluster.sbatch=['--export=ALL,API_KEY=0123456789']", "0123456789", "API_KEY"),
        (f"tracker.uri=https://me:{PASSWORD}@host", PASSWORD, "MY_SECRET"),
        ("+tracker.args.settings.api_key=0123456789", "0123456789", "API_KEY"),
        ("hub_token=0123456789", "0123456789", "HUB_TOKEN"),
        (f"checkpoint.store=s3://id:{PASSWORD}@bucket/run", PASSWORD, "MY_SECRET"),
    ],
)
@pytest.mark.parametrize("command", ["train", "check --json", "check --cfg job", "plan", "sweep train.seed=0,1"])
def test_a_secret_that_is_typed_out_is_refused_with_the_safe_form(cli, tmp_path, command, override, typed, variable):
    code, output, errors = cli(*command.split(), override)

    assert code == 2
    assert typed not in output + errors
    assert f"${{oc.env:{variable}}}" in output + errors
    assert not list(tmp_path.iterdir())


def test_one_in_a_file_is_refused_by_its_line(cli, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        f"# @package _global_\ncluster:\n  env:\n    HF_TOKEN: {HUB_TOKEN}\n"
    )

    code, output, _ = cli("check", "--config-dir", tmp_path, "experiment=mine")

    assert (code, "mine.yaml:4" in output, HUB_TOKEN in output) == (2, True, False)


@pytest.mark.parametrize(
    "override",
    [
        "cluster.env.HF_HUB_DISABLE_IMPLICIT_TOKEN=1",
        "cluster.env.TOKENIZERS_PARALLELISM=false",
        "cluster.env.HF_TOKEN_PATH=/run/secrets/hub",
        "cluster.env.GOOGLE_APPLICATION_CREDENTIALS=/run/secrets/key.json",
        f"cluster.env.AUTHORIZATION='Bearer {REFERENCE}'",
        "cluster.env.HF_TOKEN=${oc.env:UNSET,null}",
        "cluster.setup=['export HF_TOKEN=$(cat ~/token)','export API_KEY=$MINE','hf auth login --token $HF_TOKEN']",
        "cluster.setup=['export HF_TOKEN=$(gcloud secrets versions access latest --secret=hub-token)']",
        "cluster.secrets=['HF_TOKEN=hub-access/token']",
        f"tracker.uri='https://me:{REFERENCE}@host:5000/a'",
        "+data.args={eos_token:endoftext,sort_key:the_longest_first,use_auth_token:true}",
        "train.sample_prompts=['Is password=swordfish a good one?']",
    ],
)
def test_what_only_looks_like_one_passes(override):
    Checker().composer.compose([override])


@pytest.mark.slow
def test_one_that_the_users_code_prints_or_raises_reaches_no_file(tmp_path, importable_tests):
    careless = "train.callbacks=[tests.support.troubles.Careless]"

    failed = trainyard("train", *SMALL, careless, f"run.dir={tmp_path}", env=with_secret())

    assert f"the server refused {REFERENCE}" in failed.stderr
    assert f"logging in with {REFERENCE}" in (tmp_path / "logs/rank-0.log").read_text()
    assert SECRET not in failed.stdout + failed.stderr
    assert not files_that_hold(SECRET, tmp_path)


@pytest.mark.slow
def test_an_older_run_that_stored_one_still_opens_and_loses_it_on_a_resume(tmp_path):
    words = [*SMALL, "train.steps=2", "data.eval_fraction=0.1", f"run.dir={tmp_path}"]
    succeeded(trainyard("train", *words, "cluster.env.HF_TOKEN=x-x"))
    for name in ("plan.json", "config.yaml"):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace("x-x", HUB_TOKEN))

    assert "eval_loss" in succeeded(trainyard("eval", tmp_path)).stdout
    succeeded(trainyard("train", *words, f"cluster.env.HF_TOKEN={REFERENCE}"))
    assert not files_that_hold(HUB_TOKEN, tmp_path)
