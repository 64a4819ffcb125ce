"""Gymnasium's goal interface, as hindsight needs it."""

import itertools
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, flatdim


class Goals:
    """`achieved` and `desired` are where the two goals lie in a flattened observation."""

    def __init__(self, env: gymnasium.Env[Any, Any], space: Dict) -> None:
        ends = itertools.accumulate(map(flatdim, space.values()))
        places = {key: slice(end - flatdim(space[key]), end) for key, end in zip(space, ends, strict=True)}
        self.achieved, self.desired = places["achieved_goal"], places["desired_goal"]
        self._shape = space["desired_goal"].shape or ()
        self._reward = env.get_wrapper_attr("compute_reward")
        self._terminated = (
            env.get_wrapper_attr("compute_terminated") if env.has_wrapper_attr("compute_terminated") else None
        )

    @classmethod
    def of(cls, env: gymnasium.Env[Any, Any]) -> "Goals | None":
        space = env.observation_space
        if not isinstance(space, Dict) or not env.has_wrapper_attr("compute_reward"):
            return None
        return (
            cls(env, space)
            if all(isinstance(space.spaces.get(f"{key}_goal"), Box) for key in ("achieved", "desired"))
            else None
        )

    def judge(self, achieved: np.ndarray, desired: np.ndarray, info: Mapping[str, Any]) -> tuple[float, bool]:
        """The reward, and whether the step is terminal."""
        arguments = achieved.reshape(self._shape).copy(), desired.reshape(self._shape).copy(), info
        terminated = self._terminated is not None and bool(self._terminated(*arguments))
        return np.asarray(self._reward(*arguments), float).item(), terminated
