"""Everything that the resolver needs from outside the config, gathered without torch."""

import json
from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from trainyard.config.schema import Config
from trainyard.config.sections.training import Requirements
from trainyard.host.cluster import ClusterFacts, gather_cluster
from trainyard.host.hub import Repository, gather_repository, tokenizer_name
from trainyard.host.machine import Machine, gather_machine
from trainyard.host.objects import with_store_variables
from trainyard.host.weight_files import leading_file
from trainyard.plan import least_vocab
from trainyard.plan.adapter import PeftAdapter, gather_adapter
from trainyard.plan.data import DataFacts, gather_data
from trainyard.plan.survey import TRAINED_VISION, ImageSurvey, Survey
from trainyard.resolver.facts.branch import gather_branch, with_branch
from trainyard.resolver.facts.earlier import RunFacts, gather_run
from trainyard.resolver.facts.other_models import (
    OTHER_MODEL_KEYS,
    OtherModel,
    gather_other_model,
    gather_tokenizer_difference,
)
from trainyard.resolver.facts.own_code import OwnData, gather_own_data, gather_requirements
from trainyard.resolver.facts.parent import Changes, InitialWeights, gather_changes, gather_initial_weights
from trainyard.resolver.facts.rollout import ServerFacts, gather_reward_problem, gather_server
from trainyard.resolver.facts.store import gather_store, with_store
from trainyard.resolver.facts.survey import gather_image_survey, gather_survey
from trainyard.resolver.facts.timing import TimingFacts, gather_timing
from trainyard.runs.basis import Named

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Facts:
    machine: Machine
    cluster: ClusterFacts
    launching: bool  # false in a dry-run, which may describe another machine
    model: Repository | None  # what model.path names
    tokenizer: Repository | None  # None for bytes
    data: DataFacts
    run: RunFacts
    init_from: InitialWeights
    changes: Changes = field(default_factory=Changes)  # against the run that resumes or, for a new one, its parent
    survey: Survey | None = None  # what transformers says of model.path
    image_survey: ImageSurvey | None = None  # only for data with images
    timing: TimingFacts = field(default_factory=TimingFacts)
    adapter: PeftAdapter | None = None  # what lora.init_from names
    own_data: OwnData | None = None  # only where train.epochs needs it
    own_task: Requirements | None = None  # None unless a launch has asked
    other_models: dict[str, OtherModel] = field(default_factory=dict)  # by the key that names each
    tokenizer_difference: str | None = None  # between the student's and the teacher's
    reward_problem: str | None = None  # that a launch has found
    server: ServerFacts = field(default_factory=ServerFacts)
    # What the search for a layout has found on these facts. The points of a sweep mostly ask the same.
    searches: dict[str, Any] = field(default_factory=dict, compare=False)


class Gatherer:
    """Looks at each thing once, however many configs are resolved."""

    def __init__(self, launching: bool = False) -> None:
        self.launching = launching
        self._seen: dict[Hashable, Any] = {}
        self._searches: dict[str, Any] = {}

    def __call__(self, config: Config) -> Facts:
        with with_store_variables(config.cluster.env):
            return self._gather(config)

    def _gather(self, config: Config) -> Facts:
        tokenizer = tokenizer_name(config)
        tokenizer_facts = None if tokenizer == "bytes" else self._once(gather_repository, tokenizer)
        model = self._once(gather_repository, config.model.repository) if config.model.repository else None
        run = self._once(gather_run, config.run.dir)
        if store := config.checkpoint.store:
            run = with_store(run, self._once(gather_store, store))
        if config.train.branch_from and not run.plan:
            run = with_branch(run, self._once(gather_branch, config.train.branch_from))
        own = run.own_data(config.data)
        data = self._once(gather_data, config.data, tokenizer, tokenizer_facts and tokenizer_facts.folder, own)
        survey = image_survey = None
        weights = model.folder if model and config.model.pretrained and leading_file(model.files) else None
        if model and "model_type" in model.config and (config.model.is_hugging_face or weights):
            built = json.dumps(_as_built(model.config, config))
            survey = self._once(gather_survey, built, least_vocab(config, data.prepared), weights)
            if config.model.sees and survey and survey.vision and data.has_images:
                image_survey = self._once(gather_image_survey, built, tokenizer, config.data.chat_template)
        own_data = own_task = None
        if self.launching and config.train.epochs is not None and not config.data.is_built_in:
            asked = json.dumps([config.data.kind, config.data._target_, config.data.args])
            own_data = self._once(gather_own_data, asked, json.dumps(config.cluster.env))
        if self.launching and config.task.is_own:
            asked = json.dumps([config.task.kind, config.task._target_, config.task.args])
            own_task = self._once(gather_requirements, asked, json.dumps(config.cluster.env))
        resumed = run.folder if run.saved_step else None
        init_from = self._once(gather_initial_weights, config.train.init_from, resumed)
        compared = resumed or init_from.run
        return Facts(
            changes=self._once(gather_changes, compared, Named.of(config)) if compared else Changes(),
            own_data=own_data,
            own_task=own_task,
            searches=self._searches,
            machine=self._once(gather_machine),
            cluster=self._once(
                gather_cluster,
                config.cluster.kind,
                config.cluster.hosts,
                config.cluster.hostfile,
                config.cluster.partition,
            ),
            launching=self.launching,
            model=model,
            survey=survey,
            image_survey=image_survey,
            tokenizer=tokenizer_facts,
            data=data,
            run=run,
            init_from=init_from,
            timing=self._once(gather_timing, config.check.calibration, config.data, data.prepared),
            adapter=self._once(gather_adapter, config.lora.init_from) if config.lora.init_from else None,
            **self._of_the_task(config, data, run),
        )

    def _of_the_task(self, config: Config, data: DataFacts, run: RunFacts) -> dict[str, Any]:
        task, server, pins = config.task, config.rollout.server, self.launching or bool(run.plan)
        named = {name: config[name] for name in OTHER_MODEL_KEYS if config[name] and config.has_effect(name)}
        models = {name: self._once(gather_other_model, path, pins) for name, path in named.items()}
        found: dict[str, Any] = {"other_models": models}
        if "task.teacher" in models and models["task.teacher"].repository.config and config.data.is_built_in:
            asked = (tokenizer_name(config), config.data.added_tokens, task.teacher)
            found["tokenizer_difference"] = self._once(gather_tokenizer_difference, *asked)
        if not config.data.has_prompts:
            return found
        if self.launching and task.is_grpo and data.prepared and data.prepared.samples:
            asked_of = (json.dumps(asdict(task)), data.prepared.folder, json.dumps(config.cluster.env))
            found["reward_problem"] = self._once(gather_reward_problem, *asked_of)
        if self.launching and server and server.startswith(("http://", "https://")) and config.cluster.kind == "local":
            found["server"] = self._once(gather_server, server)
        return found

    def _once(self, gather: Callable[..., T], *arguments: Hashable) -> T:
        if (gather, arguments) not in self._seen:
            self._seen[gather, arguments] = gather(*arguments)
        return self._seen[gather, arguments]


def _as_built(published: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Returns the model's config.json, with the run's keys that change what transformers builds."""
    built = dict(published) | ({TRAINED_VISION: config.model.train_vision} if config.model.sees else {})
    if config.model.balancing_loss is None or not config.has_effect("model.balancing_loss"):
        return built
    switch, text = {"output_router_logits": config.model.balancing_loss}, built.get("text_config")
    return built | ({"text_config": text | switch} if isinstance(text, dict) else switch)
