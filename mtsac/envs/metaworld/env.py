"""Puts a Meta-World task behind the `Env` interface, with lean or with stock stepping."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from mtsac.envs.env import Camera, Step
from mtsac.envs.metaworld import lean
from mtsac.envs.metaworld.cameras import Look, stage
from mtsac.envs.metaworld.names import CAMERAS, GOALS, HAND_SIZE, HORIZON
from mtsac.errors import InputError, Unstable
from mtsac.machine import package_version
from mtsac.records.scores import SEED_STRIDE, Start
from mtsac.settings.schema import MetaWorldSettings

log = logging.getLogger(__name__)


class MetaWorldEnv:
    """One task. Goals 0 to 49 are those of `metaworld.MT10(seed)` or its like, and higher ones are of further seeds."""

    reports_success = True
    pays_at_decisions = True
    steps_per_frame = 4

    def __init__(
        self, name: str, names: tuple[str, ...], settings: MetaWorldSettings, camera: Camera | None = None
    ) -> None:
        self._name, self._names = name, names
        self._lean, self._settings = settings.lean and _lean_is_covered(), settings
        camera = camera or Camera()
        self._camera, self._film_size = camera.name or "corner2", camera.size or (480, 480)
        if self._camera not in CAMERAS:
            raise InputError(f"Meta-World has no camera '{self._camera}'. It has {', '.join(CAMERAS)}.")
        self._sparse = settings.reward_version == "sparse"
        version = "v2" if self._sparse else settings.reward_version
        self._env = lean.build(name, self._lean, reward_function_version=version)
        self._pixels = np.empty(0)
        self._warnings = self._env.data.warning.number
        mujoco.set_mju_user_warning(log.debug)  # a warning voids its episode, and need not litter MUJOCO_LOG.TXT too

    def reset(self, start: Start) -> NDArray[Any]:
        goal_set, index = divmod(start.goal, GOALS)
        goal_seed = (start.seed + goal_set * SEED_STRIDE) % 2**32
        vector = lean.goals(self._names, self._name, goal_seed, self._lean)[index]
        return self._with_frames(lean.reset_to(self._env, vector), look=True)

    def step(self, action: Any, repeat: int = 1, look: bool = True) -> Step:
        repeat = min(repeat, HORIZON - self._env.curr_path_length) or 1  # a step past the end is refused below
        if self._lean:
            observation, reward, _, truncated, info = self._env.step(action, repeat)
        else:
            *_, (observation, reward, _, truncated, info) = (self._env.step(action) for _ in range(repeat))
        # After a warning MuJoCo resets its data, and that alone closes drawers and windows.
        if any(self._warnings.tolist()):
            raise Unstable("MuJoCo warned of an unstable simulation")
        success = bool(info["success"])
        observation = self._with_frames(observation, look)
        return Step(observation, float(success if self._sparse else reward), False, truncated, success, repeat, info)

    def render(self) -> NDArray[Any]:
        frame: NDArray[Any] = self._frames("film", self._film_size, [self._camera])[0]
        return np.flip(frame, (0, 1) if self._camera.startswith("corner") else ())  # those are mounted upside down

    def close(self) -> None:
        self._env.close()

    def _with_frames(self, state: NDArray[Any], look: bool) -> NDArray[Any]:
        settings = self._settings
        if not settings.cameras:
            return state
        if look:
            self._pixels = self._frames(settings.look, (settings.image_size,) * 2, settings.cameras).ravel()
        return np.concatenate([state, state[:HAND_SIZE], self._pixels])

    def _frames(self, look: Look, size: tuple[int, ...], cameras: Sequence[str]) -> NDArray[Any]:
        return stage(self._env.fullpath, look, *size).frames(self._env, lean.goal_marks(self._env), cameras)


@functools.cache
def _lean_is_covered() -> bool:
    found = {name: package_version(name) for name in lean.COVERED_VERSIONS}
    if found != lean.COVERED_VERSIONS:
        log.warning(
            f"Using stock Meta-World, which is slower: lean stepping is tested on {lean.COVERED_VERSIONS}, not {found}."
        )
    return found == lean.COVERED_VERSIONS
