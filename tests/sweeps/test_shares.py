from dataclasses import replace

from tests.support.plans import SMALL, plan_for
from trainyard.sweeps.shares import Shares


def test_points_get_disjoint_gpus_from_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,2")
    plan, shares = replace(plan_for(*SMALL), device="cuda", procs_per_node=2), Shares(5, 10, None)

    first, second, third = (shares.take(plan) for _ in range(3))
    shares.give_back(first[1])
    fourth = shares.take(plan)

    assert third is None
    assert [share[0].environment["CUDA_VISIBLE_DEVICES"] for share in (first, second, fourth)] == ["4,5", "6,7", "4,5"]


def test_points_get_disjoint_hosts():
    plan = plan_for(*SMALL)
    cluster = replace(plan.config.cluster, kind="ssh", hosts=tuple("abcde"), nodes=2)
    plan, shares = replace(plan, config=replace(plan.config, cluster=cluster)), Shares(0, 10, None)

    assert [share and share[0].hosts for share in map(shares.take, [plan] * 3)] == [["a", "b"], ["c", "d"], None]


def test_a_point_with_more_ranks_than_cores_runs_alone():
    plan, shares = plan_for(*SMALL), Shares(0, 10, None)

    assert shares.take(replace(plan, procs_per_node=shares.cores + 1))
    assert shares.take(plan) is None
