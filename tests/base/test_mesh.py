from unittest import mock

import torch.distributed as dist

from trainyard.plan import Degrees
from trainyard_plugins.base import mesh


def test_where_nccl_splits_the_world_an_axis_costs_one_split_and_not_one_for_each_rank():
    def split_group(split_ranks, **_):
        return next((tuple(ranks) for ranks in split_ranks if 5 in ranks), None)

    calls = {"new_group": mock.Mock(), "split_group": mock.Mock(side_effect=split_group)}
    world = {"get_rank": lambda: 5, "get_world_size": lambda: 512, "group": mock.Mock()}
    with (
        mock.patch.multiple(dist, **calls, **world),
        mock.patch.multiple(mesh, _groups={}, _host_group=mock.Mock()),
        mock.patch("torch.cuda.current_device", lambda: 0),
    ):
        built = mesh.build_mesh.__wrapped__(Degrees(dp=512, tp=1, pp=1, ep=256), "cuda")

    assert calls["split_group"].call_count == 4
    assert {call.kwargs["backend"] for call in calls["new_group"].call_args_list} == {"gloo"}
    assert (built.tensor.group, built.expert_data.group, built.expert.group) == ((5,), (5, 261), tuple(range(256)))
