"""Sampling from a server, and the proof that it has the run's weights."""

import socket

import pytest

from tests.support.ranks import RankFailed
from tests.support.rollouts import GRPO, launch
from tests.support.vllm_like import serving
from trainyard.launch.start import check_and_prepare
from trainyard.resolver.checker import Checker

pytestmark = pytest.mark.usefixtures("no_trial")
SHORT = ["rollout.max_tokens=4", "rollout.samples=3", "batch.global_size=2", "batch.micro_size=1", "model=hf"]


@pytest.fixture
def server(llama):
    with serving(llama) as served:
        yield served


@pytest.mark.parametrize(("ranks", "keys"), [(2, "sharding.stage=3"), (1, "lora.rank=2")])
def test_it_gets_each_update(server, llama, prompts, tmp_path, ranks, keys):
    asked = [prompts, *SHORT, f"model.path={llama}", server.key, "rollout.temperature=0.7", "data.eval_fraction=0.1"]

    records = launch(ranks, tmp_path / "run", *asked, keys)

    assert all(record["grad_norm"] > 0 and record["sampler_gap"] < 1e-5 for record in records)
    assert "eval_reward" in records[-1]
    assert list(server.models) == ["base"]
    assert not (tmp_path / "run/.served").exists()


@pytest.mark.parametrize(
    ("fault", "keys", "message"),
    [
        ({"loads_left": 0}, "model.pretrained=false", "The sampler is not the model that trains"),
        # In bf16 this update moves the log-probabilities less than rounding does.
        ({"loads_left": 1}, "optimizer.lr=1e-3 precision=bf16", "The new weights have not reached rollout.server"),
        ({"heeds_temperature": False}, "rollout.temperature=0.7", "--logprobs-mode processed_logprobs"),
    ],
)
def test_one_that_is_not_the_model_ends_the_run(server, llama, prompts, tmp_path, fault, keys, message):
    vars(server).update(fault)

    with pytest.raises(RankFailed, match=message):
        launch(1, tmp_path / "run", prompts, *SHORT, f"model.path={llama}", server.key, *keys.split())

    assert not list((tmp_path / "run").glob("checkpoints/step-*"))


def test_a_launch_refuses_one_that_is_not_there_or_has_too_short_a_context(server, prompts):
    def error(*more):
        return check_and_prepare(Checker(launching=True), [*GRPO, "data=prompts", prompts, *more]).errors[0].message

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "does not answer" in error(f"rollout.server=http://127.0.0.1:{unused.getsockname()[1]}")
    assert "the server's context of 64" in error(server.key)
