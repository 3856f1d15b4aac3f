"""Short runs on the device under test."""

from tests.resolver.asking import PLAIN
from tests.support.device import DEVICE, PACKED, on_device
from tests.support.plans import plan_for
from trainyard_plugins.models.attention import kernels_used
from trainyard_plugins.verification.verdict import verify


def device_plan(ranks, *asked):
    batch = ["batch.micro_size=2", f"batch.global_size={4 * ranks}"]
    machine = [f"cluster.device={DEVICE}", f"cluster.procs_per_node={ranks}"]
    return plan_for(*machine, *PLAIN.split(), "precision=fp32", *PACKED, *batch, *asked)


def _verify(plan):
    kernels_used.clear()
    return verify(plan, 2), kernels_used


def assert_verified(plan):
    """Returns the attention kernels that ran."""
    verdict, kernels = on_device(_verify, plan)
    assert [part["faults"] for part in verdict["passes"]] == [[]] * 4
    return kernels
