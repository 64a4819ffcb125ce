"""Tasks that live in a user's own loop. All that is known of one is what its entry declares."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mtsac.core.settings import Declared, External, Task
from mtsac.errors import InputError
from mtsac.suites.probe import Traits
from mtsac.suites.suite import Suite

RECIPE = {
    "workers.collectors": 0,
    "workers.evaluators": 0,
    "train.warmup_steps": 0,  # so nothing ever flails at random
    "train.updates_per_step": 2.0,
    "train.spare_updates_per_step": 30.0,
    "train.save_every_seconds": 15.0,
    "network.critic_hidden": [128, 128],
    "sac.batch_size": 128,
    "sac.n_step": 3,
    "sac.twin_value": "mean",
    "sac.success_weight": 1000.0,
    "sac.imitation": 1.0,
    "eval.final_scores": False,
}
_STEPS_A_TASK, TRAINING_OVER_SCORING = 20_000, 5


class OwnLoop(Suite):
    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        budget = {} if given.get("train.max_minutes") else {"train.total_steps": _STEPS_A_TASK * len(given["tasks"])}
        score = max(given.get("eval.episodes", 10), 1) * sum(t.external.max_steps for t in given["tasks"] if t.external)
        return RECIPE | budget | ({"eval.every_steps": TRAINING_OVER_SCORING * score} if score else {})

    @classmethod
    def expand(cls, task: Task) -> list[Task]:
        if not (task.name and task.external) or task.gym or task.kwargs or task.wrappers or task.instances:
            raise ValueError("an external task has a `name` and `external`, and no `gym`, `kwargs` or `wrappers`.")
        spaces_of(task.external)
        return [task]

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if not self.config.off_policy:
            yield "algorithm", "is a3c, which cannot learn from the episodes of a loop that it does not run."
        for role in ("collectors", "evaluators"):
            if getattr(self.config.workers, role) and not self.config.simulated:
                yield f"workers.{role}", "must be 0, since all tasks are external."
        if self.config.train.deterministic:
            yield "train.deterministic", "cannot hold where episodes come from outside. Remove it."

    def traits(self, task: Task) -> Traits:
        assert task.external, "hardware has declared itself before a run is settled"
        return Traits(*spaces_of(task.external), (task.external.max_steps,), idle_reward=0.0)

    def is_stock(self, task: Task) -> bool:
        return True

    def make(self, name: str, **kwargs: Any) -> Any:
        raise InputError(f"task '{name}' runs only in its own loop, or on its hardware during training.")


def spaces_of(external: External) -> tuple[Space[Any], Space[Any]]:
    """A ValueError says what is wrong with what is declared."""
    parts, action = {name: _box(part) for name, part in external.parts.items()}, external.action
    if not parts or any(part.choices for part in external.parts.values()) or any("/" in name for name in parts):
        raise ValueError("'observation' looks like {shape: [12]}, or maps names without a slash to such.")
    observations = parts.get("") or spaces.Dict(list(parts.items()), sort_keys=False)
    if action.choices:
        return observations, spaces.Discrete(action.choices)
    if not (actions := _box(action)).is_bounded() or actions.low.dtype.kind != "f":
        raise ValueError("'action' needs a shape with a finite `low` and `high`, or else `choices`.")
    return observations, actions


def declared(observations: Space[Any], actions: Space[Any], max_steps: int) -> dict[str, Any]:
    """The inverse of `spaces_of`, as plain values."""

    def array(space: Space[Any]) -> dict[str, Any]:
        if not isinstance(space, spaces.Box):
            raise ValueError(f"{space} is not supported with `instances: 1`. Wrap it as a Box, or a Dict of those.")
        return {"shape": space.shape, "dtype": str(space.dtype)}

    if isinstance(actions, spaces.Discrete) and actions.start == 0:
        action = {"choices": int(actions.n)}
    else:
        action = array(actions) | {end: getattr(actions, end).ravel().tolist() for end in ("low", "high")}
    by_name = isinstance(observations, spaces.Dict) and {name: array(part) for name, part in observations.items()}
    return {"observation": by_name or array(observations), "action": action, "max_steps": max_steps}


def _box(part: Declared) -> spaces.Box:
    try:
        kind = np.dtype(part.dtype)
        widest = (-np.inf, np.inf) if kind.kind == "f" else (np.iinfo(kind).min, np.iinfo(kind).max)
        ends = (usual if end is None else end for end, usual in zip((part.low, part.high), widest, strict=True))
        low, high = (np.reshape(end, part.shape) if np.size(end) > 1 else np.full(part.shape, end) for end in ends)
        return spaces.Box(low.astype(kind), high.astype(kind), dtype=kind.type)
    except (TypeError, ValueError) as error:
        raise ValueError(f"its shape, dtype and bounds do not make an array ({error}).") from None
