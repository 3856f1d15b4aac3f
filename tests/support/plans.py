from trainyard.launch.start import check_and_prepare
from trainyard.resolver.checker import Checker

# Small enough for a step to take milliseconds, with sizes that tp=2 and tp=4 do not divide.
SMALL = [
    "cluster.device=cpu",
    "model.hidden=32",
    "model.layers=2",
    "model.ffn=50",
    "data.seq_len=16",
    "batch.global_size=12",
]


def plan_for(*overrides):
    """The Plan that `trainyard train` would launch, with its data prepared."""
    report = check_and_prepare(Checker(launching=True), overrides)
    assert report.plan, [finding.message for finding in report.errors]
    return report.plan


def ask_in_this_process(*question):
    from trainyard_plugins.models.hf.survey.answer import answer

    return answer(*question)


def ask_about_images_in_this_process(*question):
    from trainyard_plugins.models.hf.survey.images import answer

    return answer(*question)
