"""The rules, by topic, in the order in which their findings are shown."""

from trainyard.kubernetes import rules as kubernetes
from trainyard.resolver.rules import (
    batch,
    branch,
    cluster,
    context,
    data,
    distillation,
    escape_hatch,
    estimates,
    fp8,
    hardware,
    held_out,
    images,
    keys,
    layout,
    machine,
    mixture,
    model,
    moments,
    optimizer,
    precision,
    preference,
    records,
    resume,
    rollout,
    speed,
    splitting,
    starting_weights,
    training,
    tuning,
)
from trainyard.resolver.rules.rule import rules_in

TOPICS = (
    keys, machine, cluster, kubernetes, model, tuning, splitting, layout, context, batch, precision, fp8, optimizer,
    moments, hardware, speed, escape_hatch, data, mixture, held_out, records, preference, rollout, distillation,
    images, training, starting_weights, resume, branch, estimates,
)  # fmt: skip
RULES = rules_in(*TOPICS)
