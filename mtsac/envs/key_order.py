"""Keeps the keys of a Dict observation in the order that a policy was trained on, however a task declares them.

Features are the observation's arrays end to end. Without this, a task that listed the same keys in another order would
hand each network input another key's numbers.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.spaces import Dict
from msgspec.structs import replace

from mtsac.envs.env import Environment
from mtsac.records.spec import PolicySpec
from mtsac.settings import keys
from mtsac.settings.schema import Config, Task
from mtsac.spaces.images import has_image_shape


def list_keys(space: gymnasium.Space[Any], prefix: str = "") -> tuple[str, ...]:
    """List a Dict space's keys in order. A nested key is like "pixels/front"."""
    if not isinstance(space, Dict):
        return (prefix.rstrip("/"),) if prefix else ()
    return tuple(key for name, subspace in space.items() for key in list_keys(subspace, f"{prefix}{name}/"))


def in_order(space: gymnasium.Space[Any], order: Sequence[str] | None, prefix: str = "") -> gymnasium.Space[Any]:
    """Return the space with its keys sorted as in `order`, which is a result of `list_keys`.

    A key that `order` lacks keeps its position, so renaming one key moves no other.
    """
    if not (order and isinstance(space, Dict)):
        return space
    ranks: dict[str, int] = {}  # for each of this Dict's names: where it, or the first key nested in it, is in `order`
    for rank, key in enumerate(order):
        for name in space:
            if f"{key}/".startswith(f"{prefix}{name}/"):
                ranks.setdefault(name, rank)
    sorted_names = iter(sorted(ranks, key=ranks.__getitem__))
    names = [next(sorted_names) if name in ranks else name for name in space]
    return Dict([(name, in_order(space[name], order, f"{prefix}{name}/")) for name in names], sort_keys=False)


def with_keys_in_order(env: Environment, task: Task) -> Environment:
    """Give the environment a space in the task's key order. Its observations are dicts, and need no change."""
    space = in_order(env.observation_space, task.observation_keys)
    if list_keys(space) == list_keys(env.observation_space):
        return env
    ordered = gymnasium.Wrapper[Any, Any, Any, Any](env)
    ordered.observation_space = space
    return ordered


def ordered_like(config: Config, policy: PolicySpec, renamed: Mapping[str, str]) -> Config:
    """Give each task the key order and the image ranges that a trained policy has for it, unless the task has its own.

    `renamed` maps a task's name to its name in the policy. A task that the policy lacks follows the policy's first.
    """

    def ordered(task: Task) -> Task:
        name = renamed.get(task.name, task.name)
        spaces = policy.spaces.of(policy.task_names.index(name) if name in policy.task_names else 0)
        has_deep_arrays = any(
            has_image_shape(key.shape) and name not in spaces.images for name, key in spaces.observation_keys.items()
        )
        if task.image_ranges is None and (spaces.image_ranges or has_deep_arrays):
            task = replace(task, image_ranges=spaces.image_ranges)
        is_dict = "dict" in (spaces.structure or ())
        return (
            replace(task, observation_keys=tuple(spaces.observation_keys))
            if is_dict and not task.observation_keys
            else task
        )

    return keys.amended(config, {"tasks": list(map(ordered, config.tasks))})
