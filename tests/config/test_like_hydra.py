"""Hydra's grammar gives Hydra's result."""

import tempfile
import warnings
from pathlib import Path

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from tests.resolver.asking import check
from tests.resolver.test_properties import seeded
from trainyard.config.compose import Composer
from trainyard.config.overrides import format_value
from trainyard.config.settings import flatten
from trainyard.errors import Refused

ROOT = "model.args"  # any key may stand below it
GROUPS, OPTIONS = ("size", "shade"), ("a", "b", "c")
numbers = st.integers(0, 9)
lists = st.lists(numbers, min_size=2, max_size=3)
contents = st.fixed_dictionaries(
    {}, optional={"n": numbers, "items": lists, "inner": st.dictionaries(st.sampled_from("xy"), numbers, min_size=1)}
)
packages = st.sampled_from([ROOT, f"{ROOT}.left", f"{ROOT}.right"])
files = st.tuples(contents, st.none() | packages)
options = st.sampled_from(OPTIONS) | st.lists(st.sampled_from(OPTIONS), min_size=1, max_size=3, unique=True)
places = st.builds("{}@{}".format, st.sampled_from(GROUPS), packages) | st.sampled_from(GROUPS)
keys = st.builds("{}.{}".format, packages, st.sampled_from(["n", "inner.x", "items.1", "new"]))
overrides = st.one_of(
    st.tuples(st.just("choose"), places, options),
    st.tuples(st.just("drop"), places, st.none()),
    st.tuples(st.just("set"), keys, numbers),
    st.tuples(st.just("set"), packages.map("{}.items".format), lists),
    st.tuples(
        st.just("set"), packages.map("{}.inner".format), st.dictionaries(st.sampled_from("yz"), numbers, min_size=1)
    ),
    st.tuples(st.just("remove"), keys, st.none()),
)


def spelt(action, name, value, defaults):
    if action in ("drop", "remove"):
        return f"~{name}"
    return f"{'++' if action == 'set' else '' if name in defaults else '+'}{name}={format_value(value)}"


def write_tree(folder, option_files, defaults, own, own_place):
    names = [(group, option) for group in GROUPS for option in OPTIONS]
    for (group, option), (content, package) in zip(names, option_files, strict=True):
        (folder / group).mkdir(exist_ok=True)
        header = f"# @package {package}\n" if package else ""
        (folder / group / f"{option}.yaml").write_text(header + yaml.safe_dump(content))
    listed = [{place: option} for place, option in defaults.items()]
    listed.insert(own_place, "_self_")
    (folder / "team.yaml").write_text(yaml.safe_dump({"defaults": listed, "model": {"args": own}}))


def ours_below(values):
    return {name: value for name, value in values if name.startswith((f"{ROOT}.", *GROUPS))}


@settings(seeded, max_examples=60)
@given(
    st.lists(files, min_size=6, max_size=6),
    st.dictionaries(places, options, max_size=3),
    contents,
    st.integers(0, 3),
    st.lists(overrides, max_size=4),
)
@example([({"n": 1}, None)] * 6, {}, {}, 0, [("choose", f"size@{ROOT}.left", "a"), ("choose", f"size@{ROOT}", "b")])
@example([({"n": 1}, None)] * 6, {"size": "a"}, {}, 0, [("choose", "shade", "a"), ("drop", "shade", None)])
def test_a_tree_and_overrides_compose_as_in_hydra(option_files, defaults, own, own_place, changes):
    words = [spelt(*change, defaults) for change in changes]
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        write_tree(Path(name), option_files, defaults, own, own_place)
        try:
            with initialize_config_dir(name, version_base="1.3"):
                expected = OmegaConf.to_container(compose("team", words))
        except (HydraException, ValueError, TypeError):  # it has no result to compare with
            assume(False)

        composed, problems = Composer([name], "team").compose(words)

    assert problems == []
    assert ours_below(composed.values.items()) == ours_below(flatten(expected))


@pytest.mark.parametrize("line", ["+experiment=a +experiment=b", "experiment=[a,b]"])
def test_several_recipes_all_apply(tmp_path, machine, line):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/a.yaml").write_text("train: {steps: 7, seed: 1}")
    (tmp_path / "experiment/b.yaml").write_text("train: {seed: 2}")

    train = check(line, config_dir=tmp_path).plan.config.train

    assert (train.steps, train.seed) == (7, 2)


def test_a_removal_that_hydra_cannot_make_is_refused_and_not_dropped(tmp_path):
    write_tree(tmp_path, [({"n": 1}, None)] * 6, {f"size@{ROOT}": ["a", "b"]}, {}, 0)

    with pytest.raises(Refused, match="Could not delete"):
        Composer([tmp_path], "team").compose([f"~size@{ROOT}"])


def test_an_item_of_a_list_and_the_working_directory(machine):
    config = check("optimizer.betas.1=0.95 run.dir=${hydra:runtime.cwd}/runs/none").plan.config

    assert (config.optimizer.betas, config.run.dir) == ((0.9, 0.95), f"{Path.cwd()}/runs/none")
    assert "no such item" in check("optimizer.betas.2=0.9").errors[0].message
