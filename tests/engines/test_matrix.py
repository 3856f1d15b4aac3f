import itertools

import pytest

from tests.support.matrix import FACTORS, PLAIN, covering, label, pairs, run_case

CASES = covering(world=4)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=label)
def test_each_pair_of_options_trains_like_one_plain_process(case):
    _, found = run_case(case, world=4)

    assert found == []


def test_the_cases_leave_out_only_pairs_that_cannot_be():
    values = [(name, value) for name, options in FACTORS.items() for value in options]
    every = {frozenset(pair) for pair in itertools.combinations(values, 2) if pair[0][0] != pair[1][0]}
    covered = {pair for case in [*CASES, *covering(world=4, rounding=True)] for pair in pairs(case)}
    impossible = [
        *[(("pp", 2), other) for other in [("stage", 2), ("stage", 3), ("overlap", True)]],
        (("stage", 0), ("offload", "optimizer")),
        *itertools.product(
            [("offload", "param"), ("offload", "both")],
            [("pp", 2), ("stage", 0), ("stage", 1), ("stage", 2)],
        ),
        *[(("precision", "fp32"), other) for other in [("level", "O1"), ("main_grad", True), ("delay_scale", True)]],
        (("level", "O1"), ("main_grad", True)),
        (("sequence", True), ("tp", 1)),
        *[(("groups_of_shards", 2), other) for other in [("pp", 2), *(("stage", n) for n in range(3))]],
        *itertools.product([("fp8", "tensorwise"), ("fp8", "rowwise")], [("precision", "fp32"), ("precision", "fp16")]),
    ]

    assert every - covered == set(map(frozenset, impossible))


# DeepSpeed's own step is not to be trusted with these; test_deepspeed_alone.py shows some of its faults.
@pytest.mark.parametrize(
    "changes",
    [
        {"precision": "fp16", "clipping": "none"},
        {"precision": "fp16", "level": "O1", "stage": 1},
        {"precision": "fp16", "level": "O1", "stage": 3},
        {"pp": 2},
        {"tp": 2, "precision": "bf16"},
        {"pp": 2, "precision": "fp16"},
        {"ep": 2, "precision": "fp16"},
        {"pp": 2, "stage": 1, "precision": "fp16", "main_grad": True},
        {"ep": 2, "tp": 2, "stage": 2},
        {"stage": 2, "clipping": "none"},
        {"precision": "bf16", "main_grad": True},
    ],
    ids=label,
)
def test_a_risky_combination_trains_like_one_plain_process(changes):
    _, found = run_case(PLAIN | changes, world=4)

    assert found == []
