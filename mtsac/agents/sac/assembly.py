"""Makes the parts that a config names."""

from typing import Any, NamedTuple

import torch

from mtsac.agents.sac.flat import FlatNetwork
from mtsac.agents.sac.gradient_rule import GradientRule
from mtsac.agents.sac.objective import Objective
from mtsac.catalog import Kind
from mtsac.core import parts
from mtsac.core.hooks import check_hooks
from mtsac.core.settings import Config
from mtsac.core.spec import PolicySpec
from mtsac.errors import InputError
from mtsac.networks.building import Layout, build_all, prepare
from mtsac.networks.checks import check_network, check_size
from mtsac.policy.model import layouts


class Assembly(NamedTuple):
    objective: Objective
    actor: FlatNetwork
    critics: list[FlatNetwork]
    actor_rule: GradientRule
    critic_rule: GradientRule


def assemble(config: Config, spec: PolicySpec) -> Assembly:
    sac, tasks = config.sac, len(config.tasks)

    def part(kind: Kind, base: type, name: str, kwargs: dict[str, Any], **sizes: int) -> Any:
        with parts.blamed(f"cannot make the {kind} '{name}'"):
            made = parts.resolve(kind, name, base).create(kwargs, settings=sac, tasks=tasks, **sizes)
        check_hooks(made, base, made.hooks, f"the {kind} '{name}'")
        return made

    def rule(whose: str, networks: list[FlatNetwork]) -> Any:
        sizes = {"weights": sum(len(one.vector()) for one in networks)}
        if sac.gradient_rule_for in ("both", whose):
            made = part("gradient rule", GradientRule, sac.gradient_rule, sac.gradient_rule_kwargs, **sizes)
            if whose == "critics" or not made.needs_positive_losses:
                return made
            if sac.gradient_rule_for == "actor":
                raise InputError(
                    f"'sac.gradient_rule_for' is actor, but '{sac.gradient_rule}' needs positive losses, which only "
                    "the critics have. Remove it."
                )
        return part("gradient rule", GradientRule, "mean", {}, **sizes)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        features, actions = spec.feature_size, spec.action_size
        objective = part(
            "objective", Objective, sac.objective, sac.objective_kwargs, features=features, actions=actions
        )
        (acting,) = layouts(spec)
        judging = Layout.of(
            spec.network, features + actions, objective.critic_outputs, tasks, critic=True, actions=actions
        )
        everything = [acting] + [judging] * sac.critics
        check_size(everything, rows=sac.batch_size * sac.actor_every)
        check_network(acting, acts=True)
        check_network(judging, acts=False)
        prepare(networks := build_all(everything, config.seed), spec.task_names)
        actor, *critics = map(FlatNetwork, networks)
        return Assembly(objective, actor, critics, rule("actor", [actor]), rule("critics", critics))
