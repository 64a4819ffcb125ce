"""Subclasses of Meta-World's tasks that run each task's own code over faster plumbing.

Nothing in Meta-World is patched, so stock environments in the same process stay stock.
"""

import copy
import functools
import math
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar

import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.sawyer_xyz_env import SawyerXYZEnv
from numpy.typing import NDArray

from mtsac.envs.metaworld.lean.scalar import REPLACEMENTS
from mtsac.envs.metaworld.names import STATE_SIZE

Array = NDArray[np.float64]

_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
_HAND_ORIENTATION = (1.0, 0.0, 1.0, 0.0)
_MAX_SETTLED_STATES = 1000  # for each task; a goal adds at most one


def build(name: str, lean: bool, **kwargs: Any) -> Any:
    return (_lean_class(name) if lean else ALL_V3_ENVIRONMENTS[name])(**kwargs)


def expert(name: str) -> Callable[[Array], Array]:
    """Meta-World's own scripted policy."""
    from metaworld.policies import ENV_POLICY_MAP

    policy = ENV_POLICY_MAP[name]()

    def act(observation: Array) -> Array:
        with warnings.catch_warnings(action="ignore"):  # of actions past the bounds
            return np.asarray(policy.get_action(observation[:STATE_SIZE]))

    return act


class LeanSawyer(SawyerXYZEnv):  # type: ignore[misc]
    """Comes between a task's class and `SawyerXYZEnv` in the method order."""

    settled_states: ClassVar[dict[bytes, Array]]
    _settling = True

    def _initialize_simulation(self) -> tuple[Any, Any]:
        model = copy.copy(_model_without_looks(self.fullpath))
        data = mujoco.MjData(model)
        # Views into MuJoCo's memory, which stay live.
        self._hand, self._left_claw, self._right_claw = (
            data.body(name).xpos for name in ("hand", "leftclaw", "rightclaw")
        )
        self._left_finger, self._right_finger = (data.site(f"{side}EndEffector").xpos for side in ("left", "right"))
        self._mocap, self._ctrl = data.mocap_pos[0], data.ctrl
        self._pads = [model.geom(f"{side}pad_geom").id for side in ("left", "right")]
        self.get_body_com = functools.cache(lambda name: data.body(name).xpos)
        self._site = functools.cache(lambda name: data.site(name).xpos)
        return model, data

    def _coast(self, action: NDArray[np.floating], steps: int) -> None:
        """The physics of so many steps, without an observation, a reward or a success flag.

        In plain floats: after the physics has emptied the caches, each call of numpy takes microseconds.
        """
        if self.curr_path_length + steps > self.max_path_length:
            raise ValueError("The episode is over. Reset the environment.")
        mocap, ctrl, bounds = self._mocap.data, self._ctrl.data, self._mocap_bounds
        *moves, grip = action.tolist()
        rounded = action.dtype.type  # stock scales an action in its own precision
        moves = [float(rounded(min(max(move, -1), 1)) * self.action_scale) for move in moves]
        ctrl[0], ctrl[1] = grip, -grip
        for _ in range(steps):
            for axis, (low, high) in enumerate(bounds):
                mocap[axis] = min(max(mocap[axis] + moves[axis], low), high)
            mujoco.mj_step(self.model, self.data, self.frame_skip)
        self.curr_path_length += steps

    @functools.cached_property
    def _mocap_bounds(self) -> list[tuple[float, float]]:
        return list(zip(self.mocap_low.tolist(), self.mocap_high.tolist(), strict=True))

    def step(self, action: NDArray[np.floating], repeat: int = 1) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._coast(action, repeat)
        # Stock moves the goal's sites first, and this call moves them back.
        mujoco.mj_forward(self.model, self.data)
        space = self.sawyer_observation_space
        observation = np.minimum(np.maximum(self._get_obs(), space.low), space.high)
        reward, info = self.evaluate_state(observation, action)
        return observation.copy(), reward, False, self.curr_path_length == self.max_path_length, info

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        # Stock runs `reset_model` twice. The first pass places bodies in the model, and its physics is wiped.
        self.curr_path_length = 0
        self._place_unsettled()
        mujoco.mj_resetData(self.model, self.data)
        observation = self.reset_model()
        self._prev_obs = observation[:18].copy()
        observation[18:36] = self._prev_obs
        return observation, {}

    def reset_unsettled(self) -> None:
        """Draw from the random stream as `reset` does, without simulating the hand's settling."""
        self._place_unsettled()
        self._place_unsettled()

    def _place_unsettled(self) -> None:
        self._settling = False
        self.reset_model()
        self._settling = True

    def _reset_hand(self, steps: int = 50) -> None:
        if self._settling:
            self._mocap[:] = self.hand_init_pos
            self.data.mocap_quat[0] = _HAND_ORIENTATION
            self._ctrl[:] = (-1, 1)
            self._settle(steps * self.frame_skip)
        self.init_tcp = self.tcp_center

    def _settle(self, physics_steps: int) -> None:
        """Restore all but the last step from a cache. That one is simulated, and refills all derived data."""
        start = self._physics_state().tobytes() + self.model.body_pos.tobytes()
        if (settled := self.settled_states.get(start)) is not None:
            mujoco.mj_setState(self.model, self.data, settled, _STATE)
        else:
            mujoco.mj_step(self.model, self.data, physics_steps - 1)
            if len(self.settled_states) < _MAX_SETTLED_STATES:
                self.settled_states[start] = self._physics_state()
        mujoco.mj_step(self.model, self.data)

    def _physics_state(self) -> Array:
        state = np.empty(mujoco.mj_stateSize(self.model, _STATE))
        mujoco.mj_getState(self.model, self.data, state, _STATE)
        return state

    @property
    def tcp_center(self) -> Array:
        return (self._right_finger + self._left_finger) / 2.0  # type: ignore[no-any-return]

    def _get_site_pos(self, site_name: str) -> Array:
        return self._site(site_name).copy()  # type: ignore[no-any-return]

    def _get_curr_obs_combined_no_goal(self) -> Array:
        gap = self._right_claw - self._left_claw
        positions, orientations = self._get_pos_objects().tolist(), self._get_quat_objects().tolist()
        first = positions[:3] + orientations[:4]
        second = positions[3:] + orientations[4:] if len(positions) > 3 else [0.0] * 7
        return np.array([*self._hand.tolist(), min(math.sqrt(gap.dot(gap)) / 0.1, 1.0), *first, *second])

    def _get_obs(self) -> Array:
        frame = self._get_curr_obs_combined_no_goal()
        observation = np.concatenate((frame, self._prev_obs, self._target_pos))
        self._prev_obs = frame
        return observation

    def touching_object(self, object_geom_id: int) -> bool:
        contacts = self.data.contact
        forces = dict.fromkeys(self._pads, 0.0)
        for index, pair in enumerate(contacts.geom.tolist()):
            if object_geom_id in pair:
                for pad in forces.keys() & pair:
                    forces[pad] += self.data.efc_force[contacts.efc_address[index]]
        return all(force > 0 for force in forces.values())


@functools.cache
def _lean_class(name: str) -> type:
    stock = ALL_V3_ENVIRONMENTS[name]
    shared = _rebound(SawyerXYZEnv._gripper_caging_reward, {})
    plumbing = type("LeanSawyer", (LeanSawyer,), {"_gripper_caging_reward": shared})
    lean = type(stock.__name__, (stock, plumbing), {"settled_states": {}})
    for key, member in vars(stock).items():
        if isinstance(member, FunctionType):
            setattr(lean, key, _rebound(member, {stock.__name__: lean}))
        elif isinstance(member, staticmethod):
            setattr(lean, key, staticmethod(_rebound(member.__func__, {stock.__name__: lean})))
    return lean


def _rebound(function: Any, names: dict[str, Any]) -> FunctionType:
    """The same code, looking up the scalar helpers where it used to find the slow ones."""
    scope = function.__globals__ | REPLACEMENTS | names
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)


@functools.cache
def _model_without_looks(path: str) -> Any:
    """The model without textures and purely visual meshes, which are most of its memory and load time."""
    spec = mujoco.MjSpec.from_file(path)
    lightest, heaviest = spec.compiler.inertiagrouprange
    for geom in list(spec.geoms):
        if not (geom.name or geom.contype or geom.conaffinity or lightest <= geom.group <= heaviest):
            geom.delete()
    for material in spec.materials:
        material.textures = [""] * len(material.textures)
    used = {geom.meshname for geom in spec.geoms}
    for asset in [*spec.textures, *(mesh for mesh in spec.meshes if mesh.name and mesh.name not in used)]:
        asset.delete()
    return spec.compile()
