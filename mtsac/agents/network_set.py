"""The networks that an algorithm trains, each with its optimiser and its gradient rule.

The weights themselves are in the update's state, as one vector for each network: `NAME.weights`, `NAME.target` for
its target network, and `NAME.optimizer.*`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mtsac.acting.heads import head_of
from mtsac.acting.in_torch import features_of
from mtsac.acting.model import action_mask, views
from mtsac.agents.gradient_rules import GradientRule
from mtsac.agents.optimizers import Optimizer
from mtsac.engine.flat import FlatNetwork, vector_of
from mtsac.engine.plug_in import State, on_device_of, overrides
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.extensions.catalog import Kind
from mtsac.extensions.hooks import check_hooks
from mtsac.networks.building import Blueprint, build_all, prepare
from mtsac.networks.checks import check_network, check_size
from mtsac.networks.views import View
from mtsac.records.spec import PolicySpec
from mtsac.settings.schema import Config, has_phases


class Trained(NamedTuple):
    """An algorithm's description of a network that it trains."""

    rate: float  # the learning rate
    build: Callable[[], nn.Module] | None = None  # for "actor" and "critics", the default is the config's network
    members: int | None = None  # the size of an ensemble, whose members' outputs are stacked
    target: bool = False  # whether the network has a target network
    plain: bool = False  # whether to use Adam at a constant rate without clipping, whatever the settings say
    trained_with: str | None = None  # another network, whose steps also train this network along the same loss


class Network(NamedTuple):
    """A network that has been built, with what trains it."""

    plan: Trained
    flat: FlatNetwork
    initial_weights: Tensor  # the weights before any training: [weights], or [members, weights] for an ensemble
    build: Callable[[], nn.Module]
    optimizer: Optimizer
    rule: GradientRule


class NetworkSet(ABC):
    """An algorithm's networks by name, and the facts about the run that calling and training them depends on.

    The subclass `Assembly` adds the algorithm and its objective, which decide what the networks are.
    """

    networks: dict[str, Network]
    actor: FlatNetwork
    critic: FlatNetwork | None
    plug_ins: nn.ModuleDict  # the plug-ins whose tensors belong to the update's state
    rows_per_task: int  # where a batch holds equally many rows of each task, one task after another; otherwise 0

    def __init__(self, config: Config, spec: PolicySpec) -> None:
        self.settings = config.sac
        self.spec = spec
        self.tasks = len(spec.task_names)
        self.head = head_of(spec)
        self.option_counts = spec.spaces.option_counts
        self.action_mask = action_mask(spec)
        self.features = features_of(spec, spec.layout.fields)
        self.views = {"actor": views(spec)[0], "critics": View.of(spec, 1, critic=True)}
        self.has_unknown_units = config.has_unknown_units
        self.has_teacher = config.train.teacher is not None
        self.has_demonstrations = bool(config.demonstrations)
        # In a sequence of tasks, the actor keeps imitating what it did at the end of each finished phase.
        self.retains = has_phases(config.tasks) and not self.has_teacher

    @abstractmethod
    def q_value(self, outputs: Tensor) -> Tensor:
        """Turn the critics' outputs, [critics, rows, critic_outputs], into their values, [critics, rows]."""

    @abstractmethod
    def policy_losses(self) -> list[Callable[..., Tensor]]:
        """Return the actor's loss, and the temperature's loss if the algorithm has a temperature."""

    def encoder_of(self, network: str) -> str:
        """Return the name of the encoder of "actor" or "critics". They share an encoder if they see the same images."""
        return "encoder" if self.views[network].encoder == self.views["actor"].encoder else "critic_encoder"

    def _build_networks(self, plans: dict[str, Trained], critic_outputs: int, seed: int) -> None:
        """Build the networks that the algorithm plans, and the image encoders that they need."""
        if "actor" not in plans or plans["actor"].build or plans["actor"].members:
            raise TypeError("networks() must name an 'actor', which is one network from the config")
        if "critics" in plans and not plans["critics"].members:
            raise TypeError("'critics' is an ensemble: give its `members`, even if that is 1")
        blueprints = {"actor": self.views["actor"].blueprint}  # of the networks that the config describes
        if "critics" in plans and not plans["critics"].build:
            blueprints["critics"] = self._critic_blueprint(critic_outputs)
        encoder_plans = {}
        for name, view in self.views.items():  # the critics come last, so they train a shared encoder
            if name in plans and view.encoder:
                blueprints[self.encoder_of(name)] = view.encoder
                encoder_plans[self.encoder_of(name)] = Trained(plans[name].rate, trained_with=name)
        plans = {"actor": plans["actor"]} | encoder_plans | plans  # the order in which workers initialise them
        self._check_blueprints(blueprints, plans)

        builders = {name: plan.build or blueprints[name].build for name, plan in plans.items()}
        modules = build_all([builders[name] for name, plan in plans.items() for _ in range(plan.members or 1)], seed)
        prepare(modules, self.spec.task_names)
        self.networks = {}
        for name, plan in plans.items():
            members = [modules.pop(0) for _ in range(plan.members or 1)]
            self.networks[name] = self._make_network(name, plan, members, builders[name])
        self.actor = self.networks["actor"].flat
        self.critic = self.networks["critics"].flat if "critics" in self.networks else None
        self.rows_per_task = math.ceil(self.settings.batch_size / self.tasks) if self._needs_rows_by_task() else 0

    def _critic_blueprint(self, outputs: int) -> Blueprint:
        """Describe a critic, which takes a continuous action as an input, or has outputs for each Discrete action."""
        spec = self.spec
        if spec.spaces.choices:
            return View.of(spec, outputs * spec.action_size, critic=True).blueprint
        return View.of(spec, outputs, critic=True, actions=spec.action_size).blueprint

    def _check_blueprints(self, blueprints: dict[str, Blueprint], plans: dict[str, Trained]) -> None:
        members = [blueprint for name, blueprint in blueprints.items() for _ in range(plans[name].members or 1)]
        check_size(members, rows=self.settings.batch_size * self.settings.actor_every)
        for name, blueprint in blueprints.items():
            check_network(blueprint, acts=name in ("actor", "encoder"))

    def _make_network(
        self, name: str, plan: Trained, members: list[nn.Module], build: Callable[[], nn.Module]
    ) -> Network:
        weights = torch.stack([vector_of(member) for member in members])
        flat = FlatNetwork(members[0])
        kind, kwargs = ("adam", {}) if plan.plain else (self.settings.optimizer, self.settings.optimizer_kwargs)
        optimizer = self._make_plug_in("optimizer", Optimizer, kind, kwargs, named=flat.named)
        rule = self._make_gradient_rule(name, weights.numel())
        return Network(plan, flat, weights if plan.members else weights[0], build, optimizer, rule)

    def _make_gradient_rule(self, network: str, weights: int) -> Any:
        """Make the config's gradient rule if that rule applies to this network, and otherwise the rule `mean`."""
        sac = self.settings
        if network in ("actor", "critics") and sac.gradient_rule_for in ("both", network):
            rule = self._make_plug_in(
                "gradient rule", GradientRule, sac.gradient_rule, sac.gradient_rule_kwargs, weights=weights
            )
            if network == "critics" or not rule.needs_positive_losses:
                return rule
            if sac.gradient_rule_for == "actor":
                raise InputError(
                    f"'sac.gradient_rule_for' is actor, but '{sac.gradient_rule}' needs positive losses, which only "
                    "the critics have. Remove 'sac.gradient_rule_for'."
                )
        return self._make_plug_in("gradient rule", GradientRule, None, {}, weights=weights)

    def _make_plug_in(self, kind: Kind, base: type, name: str | None, kwargs: dict[str, Any], **attributes: Any) -> Any:
        """Make an instance of the class called `name`, or of `base` if there is no name."""
        with plugins.blamed(f"cannot make the {kind} '{name or base.__name__}'"):
            plug_in_class: Any = plugins.resolve(kind, name, base) if name else base
            plug_in = plug_in_class.create(kwargs, settings=self.settings, tasks=self.tasks, **attributes)
        check_hooks(plug_in, base, plug_in.hooks, f"the {kind} '{name}'")
        return plug_in

    def _needs_rows_by_task(self) -> bool:
        """Return whether a gradient rule or the critics are faster on a batch that is sorted into equal groups."""
        combines = any(overrides(network.rule, "combine") for network in self.networks.values())
        return combines or bool(self.critic and self.critic.takes_rows_by_task)


@dataclass
class Weights:
    """The `nets` that `Agent.between_rounds` gets, through which an algorithm reads and changes the weights."""

    network_set: NetworkSet
    state: State

    def weights(self, name: str) -> State:
        """Return a network's tensors by name, stacked for an ensemble. Changing them in place changes the network."""
        return self.network_set.networks[name].flat.named(self.state[f"{name}.weights"])

    def reset(self, name: str, keep: float = 0.0) -> None:
        """Reinitialise a network, its target network and its optimiser. `keep` is the old weights' share in the new."""
        network = self.network_set.networks[name]
        members = [network.build() for _ in range(network.plan.members or 1)]
        prepare(members, self.network_set.spec.task_names)
        old = self.state[f"{name}.weights"]
        new = torch.stack([vector_of(member) for member in members]).view(old.shape).to(old.device)
        for key, tensor in fresh_state(self.network_set, name, new.lerp(old, keep)).items():
            self.state[key].copy_(tensor)


def fresh_state(network_set: NetworkSet, name: str, weights: Tensor) -> State:
    """Return a network's entries in the update's state, for training that starts from these weights."""
    network = network_set.networks[name]
    state = {f"{name}.weights": weights}
    with on_device_of(weights):
        state |= {f"{name}.optimizer.{key}": tensor for key, tensor in network.optimizer.init(weights).items()}
    if network.plan.target:
        state[f"{name}.target"] = weights
    return state


def metric_prefix(network: str) -> str:
    """Return the word that starts the keys of a network's metrics, as in `critic_loss`."""
    return "critic" if network == "critics" else network
