import pytest

from tests.support.hf_models import save_model
from tests.support.rollouts import write_prompts
from trainyard.resolver import facts


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return write_prompts(tmp_path_factory.mktemp("prompts") / "prompts.jsonl")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def no_trial(monkeypatch):
    """It costs a process, and the ranks try the rewards again."""
    monkeypatch.setattr(facts, "gather_reward_problem", lambda *_: None)
