"""Makes the parts and the networks that a config names."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mtsac.acting.heads import head_of
from mtsac.acting.in_torch import features_of
from mtsac.acting.model import action_mask, layouts, views
from mtsac.agents.agent import Agent, Trained
from mtsac.agents.gradient_rules import GradientRule
from mtsac.agents.nets import singular
from mtsac.agents.optimizers import Optimizer
from mtsac.agents.sac import Objective
from mtsac.engine.flat import FlatNetwork, vector_of
from mtsac.engine.part import overrides
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.extensions.catalog import Kind
from mtsac.extensions.hooks import check_hooks
from mtsac.networks.building import Layout, build_all, prepare
from mtsac.networks.checks import check_network, check_size
from mtsac.networks.views import View
from mtsac.records.spec import PolicySpec
from mtsac.replay.samplers import Sampler
from mtsac.settings.schema import Config, take_turns


class Network(NamedTuple):
    plan: Trained
    flat: FlatNetwork
    first: Tensor  # its weights at the start
    build: Callable[[], nn.Module]
    optimizer: Optimizer
    rule: GradientRule


class Assembly:
    """`parts` are those whose state goes round with the update."""

    def __init__(self, config: Config, spec: PolicySpec) -> None:
        self.settings, self.spec, self.tasks = config.sac, spec, len(spec.task_names)
        self.head, self.action_mask, self.features = (
            head_of(spec),
            action_mask(spec),
            features_of(spec, spec.layout.slots),
        )
        self.has_teacher = config.train.teacher is not None
        self.has_demonstrations = bool(config.demonstrations)
        self.retains = take_turns(config.tasks) and not self.has_teacher  # what a task has learned in its turn
        self.views = {"actor": views(spec)[0], "critics": View.of(spec, 1, critic=True)}
        sac, sizes = config.sac, {"features": spec.feature_size, "actions": spec.action_size}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            given = sizes | {
                "seen": {name: view.layout.inputs for name, view in self.views.items()},
                "layout": spec.layout,
            }
            self.agent: Agent = self._make("algorithm", Agent, config.algorithm, config.algorithm_kwargs, **given)
            losses = getattr(self.agent, "losses", Objective)
            name = None if sac.objective == "sac" else sac.objective
            self.objective: Objective = self._make("objective", losses, name, sac.objective_kwargs, **sizes)
            vars(self.agent)["objective"] = self.objective
            self.sampler = self._make("sampler", Sampler, sac.sampler, sac.sampler_kwargs, capacity=sac.replay_size)
            with plugins.blamed(f"cannot make the networks of the algorithm '{config.algorithm}'"):
                self.networks = self._networks(self.agent.networks(), config.seed)
        self.actor = self.networks["actor"].flat
        self.critic = self.networks["critics"].flat if "critics" in self.networks else None
        self.published = [name for name in layouts(spec) if name in self.networks]
        rules = {f"{singular(name)}_rule": one.rule for name, one in self.networks.items() if name in self.views}
        optimizers = {f"{name}_optimizer": network.optimizer for name, network in self.networks.items()}
        self.parts = nn.ModuleDict({"agent": self.agent, "objective": self.objective} | rules | optimizers)
        # Rows of each task in a batch, where it has equally many of each in turn. Otherwise 0.
        in_groups = any(overrides(rule, "combine") for rule in rules.values())
        in_groups |= bool(self.critic and self.critic.takes_rows_by_task)
        self.group = math.ceil(sac.batch_size / self.tasks) * in_groups

    def to(self, device: torch.device) -> None:
        for module in (self.parts, self.sampler, *(network.flat.module for network in self.networks.values())):
            module.to(device)
        self.action_mask = None if self.action_mask is None else self.action_mask.to(device)

    def _make(self, kind: Kind, base: type, name: str | None, kwargs: dict[str, Any], **sizes: Any) -> Any:
        """With no `name`, the base class itself."""
        with plugins.blamed(f"cannot make the {kind} '{name or base.__name__}'"):
            found: Any = plugins.resolve(kind, name, base) if name else base
            made = found.create(kwargs, settings=self.settings, tasks=self.tasks, **sizes)
        check_hooks(made, base, made.hooks, f"the {kind} '{name}'")
        return made

    def _networks(self, plans: dict[str, Trained], seed: int) -> dict[str, Network]:
        if "actor" not in plans or plans["actor"].build or plans["actor"].members:
            raise TypeError("networks() must name an 'actor', which is one network from the config")
        if "critics" in plans and not plans["critics"].members:
            raise TypeError("'critics' is an ensemble: give its `members`, even if that is 1")
        spec, sac, outputs = self.spec, self.settings, self.objective.critic_outputs
        actions, outputs = (0, outputs * spec.action_size) if spec.spaces.choices else (spec.action_size, outputs)
        usual = {"actor": self.views["actor"].layout}
        if "critics" in plans and not plans["critics"].build:
            usual["critics"] = View.of(spec, outputs, critic=True, actions=actions).layout
        encoders = self._encoders(plans)
        usual |= {name: layout for name, (layout, _) in encoders.items()}
        following = {name: Trained(plans[owner].rate, trained_with=owner) for name, (_, owner) in encoders.items()}
        plans = {"actor": plans["actor"]} | following | plans  # in the order in which workers draw them
        sized = [one for name, one in usual.items() for _ in range(plans[name].members or 1)]
        check_size(sized, rows=sac.batch_size * sac.actor_every)
        for name, layout in usual.items():
            check_network(layout, acts=name in ("actor", "encoder"))
        builders = {name: plan.build or usual[name].build for name, plan in plans.items()}
        modules = build_all([builders[name] for name, plan in plans.items() for _ in range(plan.members or 1)], seed)
        prepare(modules, spec.task_names)
        networks = {}
        for name, plan in plans.items():
            members = [modules.pop(0) for _ in range(plan.members or 1)]
            first, flat = torch.stack(list(map(vector_of, members))), FlatNetwork(members[0])
            kind = ("adam", {}) if plan.plain else (sac.optimizer, sac.optimizer_kwargs)
            optimizer = self._make("optimizer", Optimizer, *kind, named=flat.named)
            rule = self._rule(name, first.numel())
            networks[name] = Network(plan, flat, first if plan.members else first[0], builders[name], optimizer, rule)
        return networks

    def encoder_of(self, network: str) -> str:
        return "encoder" if self.views[network].encoder == self.views["actor"].encoder else "critic_encoder"

    def _encoders(self, plans: dict[str, Trained]) -> dict[str, tuple[Layout, str]]:
        """Each with the network that trains it. Where the critics see the same images as the actor, they do."""
        seeing = ((name, view.encoder) for name, view in self.views.items() if name in plans)
        return {self.encoder_of(name): (layout, name) for name, layout in seeing if layout}

    def _rule(self, network: str, weights: int) -> Any:
        sac = self.settings
        if network in ("actor", "critics") and sac.gradient_rule_for in ("both", network):
            made = self._make(
                "gradient rule", GradientRule, sac.gradient_rule, sac.gradient_rule_kwargs, weights=weights
            )
            if network == "critics" or not made.needs_positive_losses:
                return made
            if sac.gradient_rule_for == "actor":
                raise InputError(
                    f"'sac.gradient_rule_for' is actor, but '{sac.gradient_rule}' needs positive losses, which only "
                    "the critics have. Remove it."
                )
        return self._make("gradient rule", GradientRule, None, {}, weights=weights)
