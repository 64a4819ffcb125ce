"""Meta-World tasks, lean or stock."""

import functools
import logging
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

from mtsac.core.scores import SEED_STRIDE, Start
from mtsac.core.settings import MetaWorldSettings
from mtsac.errors import InputError, Unstable
from mtsac.machine import package_version
from mtsac.suites.env import Camera, Step
from mtsac.suites.metaworld import lean
from mtsac.suites.metaworld.names import GOALS, HORIZON

log = logging.getLogger(__name__)


class MetaWorldEnv:
    """Goals 0 to 49 are those of `metaworld.MT10(seed)` or its like. Higher ones come from further seeds."""

    reports_success = True
    steps_per_frame = 4

    def __init__(
        self, name: str, names: tuple[str, ...], settings: MetaWorldSettings, camera: Camera | None = None
    ) -> None:
        self._name, self._names = name, names
        self._lean_allowed = settings.lean and _lean_is_covered()
        self._lean = self._lean_allowed and camera is None  # lean models have nothing to draw
        self._camera = camera.name or "corner2" if camera else ""
        kwargs: dict[str, Any] = {"render_mode": "rgb_array", "camera_name": self._camera} if camera else {}
        if camera and camera.size:
            kwargs["width"], kwargs["height"] = camera.size
        self._sparse = settings.reward_version == "sparse"
        version = "v2" if self._sparse else settings.reward_version
        self._env = lean.build(name, self._lean, reward_function_version=version, **kwargs)
        if camera:
            cameras = [self._env.model.camera(index).name for index in range(self._env.model.ncam)]
            if self._camera not in cameras:
                raise InputError(f"Meta-World has no camera '{self._camera}'. It has {', '.join(cameras)}.")
            # Shadows and reflections are most of what a frame costs without a GPU
            self._env.model.light_castshadow[:] = self._env.model.mat_reflectance[:] = 0
        self._warnings = self._env.data.warning.number
        mujoco.set_mju_user_warning(log.debug)  # a warning voids its episode, and need not litter MUJOCO_LOG.TXT too

    def reset(self, start: Start) -> NDArray[Any]:
        goal_set, index = divmod(start.goal, GOALS)
        goal_seed = (start.seed + goal_set * SEED_STRIDE) % 2**32
        vector = lean.goals(self._names, self._name, goal_seed, self._lean_allowed)[index]
        return lean.reset_to(self._env, vector)

    def step(self, action: Any, repeat: int = 1) -> Step:
        repeat = min(repeat, HORIZON - self._env.curr_path_length)
        for _ in range(repeat - 1):
            if self._lean:
                self._env.coast(action)
            else:
                self._env.step(action)
        observation, reward, _, truncated, info = self._env.step(action)
        # After a warning MuJoCo resets its data, and that alone closes drawers and windows.
        if self._warnings.any():
            raise Unstable("MuJoCo warned of an unstable simulation")
        success = bool(info["success"])
        return Step(observation, float(success if self._sparse else reward), False, truncated, success, repeat, info)

    def render(self) -> NDArray[Any]:
        frame = np.asarray(self._env.render())
        return frame[::-1, ::-1] if self._camera.startswith("corner") else frame  # those are mounted upside down

    def close(self) -> None:
        self._env.close()


@functools.cache
def _lean_is_covered() -> bool:
    found = {name: package_version(name) for name in lean.COVERED_VERSIONS}
    if found != lean.COVERED_VERSIONS:
        log.warning(
            f"Using stock Meta-World, which is slower: lean stepping is tested on {lean.COVERED_VERSIONS}, not {found}."
        )
    return found == lean.COVERED_VERSIONS
