"""Subclasses of Meta-World's tasks, which run each task's own reward and reset code on a faster base class.

The time is saved in four ways:

- A held action computes its observation and its reward only at its last step.
- A reset restores the hand's settled state from a cache, and does not simulate the settling again.
- Bodies and sites are looked up by name only once.
- The tasks' code calls the functions of `scalar` instead of array code.

Nothing in Meta-World is patched, so stock environments in the same process are not affected.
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

_FULL_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
_HAND_ORIENTATION = (1.0, 0.0, 1.0, 0.0)
_MAX_SETTLED_STATES = 1000  # cached for each task. Each goal adds at most one state.


def build(name: str, lean: bool, **kwargs: Any) -> Any:
    """Make a task's environment, lean or stock."""
    return (_lean_class(name) if lean else ALL_V3_ENVIRONMENTS[name])(**kwargs)


def expert(name: str) -> Callable[[Array], Array]:
    """Return Meta-World's own scripted policy for a task."""
    from metaworld.policies import ENV_POLICY_MAP

    policy = ENV_POLICY_MAP[name]()

    def act(observation: Array) -> Array:
        with warnings.catch_warnings(action="ignore"):  # the policy warns of its own actions that exceed the bounds
            return np.asarray(policy.get_action(observation[:STATE_SIZE]))

    return act


class LeanSawyer(SawyerXYZEnv):  # type: ignore[misc]
    """The faster base class. It comes between a task's class and `SawyerXYZEnv` in the method resolution order."""

    settled_states: ClassVar[dict[bytes, Array]]  # the state after the hand has settled, by the state before
    _settling = True  # whether `_reset_hand` moves the hand

    def _initialize_simulation(self) -> tuple[Any, Any]:
        model = copy.copy(_physics_only_model(self.fullpath))
        data = mujoco.MjData(model)
        # These are views into MuJoCo's memory, so they follow the simulation.
        self._hand = data.body("hand").xpos
        self._left_claw = data.body("leftclaw").xpos
        self._right_claw = data.body("rightclaw").xpos
        self._left_finger = data.site("leftEndEffector").xpos
        self._right_finger = data.site("rightEndEffector").xpos
        self._mocap = data.mocap_pos[0]  # the point that pulls the hand along
        self._ctrl = data.ctrl
        self._pads = [model.geom(f"{side}pad_geom").id for side in ("left", "right")]
        self.get_body_com = functools.cache(lambda name: data.body(name).xpos)
        self._site = functools.cache(lambda name: data.site(name).xpos)
        return model, data

    def _simulate(self, action: NDArray[np.floating], steps: int) -> None:
        """Hold the action for this many steps of physics, without computing an observation or a reward.

        This uses plain floats. The physics empties the CPU's caches, and each numpy call then takes microseconds.
        """
        if self.curr_path_length + steps > self.max_path_length:
            raise ValueError("The episode is over. Reset the environment.")
        mocap, ctrl, bounds = self._mocap.data, self._ctrl.data, self._mocap_bounds
        *moves, grip = action.tolist()
        rounded = action.dtype.type  # the stock class scales an action in the action's own precision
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
        self._simulate(action, repeat)
        # The stock class first moves the sites that mark the goal. That is left out, since this call would undo it.
        mujoco.mj_forward(self.model, self.data)
        space = self.sawyer_observation_space
        observation = np.minimum(np.maximum(self._get_obs(), space.low), space.high)
        reward, info = self.evaluate_state(observation, action)
        return observation.copy(), reward, False, self.curr_path_length == self.max_path_length, info

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        # The stock class runs `reset_model` twice. The first pass places bodies in the model, and its physics is then
        # discarded, so the hand need not settle in it.
        self.curr_path_length = 0
        self._place_unsettled()
        mujoco.mj_resetData(self.model, self.data)
        observation = self.reset_model()
        self._prev_obs = observation[:18].copy()
        observation[18:36] = self._prev_obs
        return observation, {}

    def reset_unsettled(self) -> None:
        """Draw the same random numbers as `reset` does, without simulating the hand's settling."""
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
        """Simulate the hand's settling, or restore its result from the cache.

        The last step is always simulated, which recomputes contacts and all else that MuJoCo derives from the state.
        """
        start = self._physics_state().tobytes() + self.model.body_pos.tobytes()
        if (settled := self.settled_states.get(start)) is not None:
            mujoco.mj_setState(self.model, self.data, settled, _FULL_STATE)
        else:
            mujoco.mj_step(self.model, self.data, physics_steps - 1)
            if len(self.settled_states) < _MAX_SETTLED_STATES:
                self.settled_states[start] = self._physics_state()
        mujoco.mj_step(self.model, self.data)

    def _physics_state(self) -> Array:
        state = np.empty(mujoco.mj_stateSize(self.model, _FULL_STATE))
        mujoco.mj_getState(self.model, self.data, state, _FULL_STATE)
        return state

    @property
    def tcp_center(self) -> Array:
        return (self._right_finger + self._left_finger) / 2.0  # type: ignore[no-any-return]

    def _get_site_pos(self, site_name: str) -> Array:
        return self._site(site_name).copy()  # type: ignore[no-any-return]

    def _get_curr_obs_combined_no_goal(self) -> Array:
        """Return one frame: the hand's position, the gripper's opening, and the poses of two objects."""
        gap = self._right_claw - self._left_claw
        opening = min(math.sqrt(gap.dot(gap)) / 0.1, 1.0)
        positions = self._get_pos_objects().tolist()
        orientations = self._get_quat_objects().tolist()
        first = positions[:3] + orientations[:4]
        second = positions[3:] + orientations[4:] if len(positions) > 3 else [0.0] * 7
        return np.array([*self._hand.tolist(), opening, *first, *second])

    def _get_obs(self) -> Array:
        frame = self._get_curr_obs_combined_no_goal()
        observation = np.concatenate((frame, self._prev_obs, self._target_pos))
        self._prev_obs = frame
        return observation

    def touching_object(self, object_geom_id: int) -> bool:
        """Return whether both of the gripper's pads press on the object."""
        contacts = self.data.contact
        forces = dict.fromkeys(self._pads, 0.0)
        for index, pair in enumerate(contacts.geom.tolist()):
            if object_geom_id in pair:
                for pad in forces.keys() & pair:
                    forces[pad] += self.data.efc_force[contacts.efc_address[index]]
        return all(force > 0 for force in forces.values())


@functools.cache
def _lean_class(name: str) -> type:
    """Build a task's lean class, with a copy of each of the task's methods that calls the fast functions."""
    stock = ALL_V3_ENVIRONMENTS[name]
    caging_reward = _with_fast_globals(SawyerXYZEnv._gripper_caging_reward, {})
    base = type("LeanSawyer", (LeanSawyer,), {"_gripper_caging_reward": caging_reward})
    lean = type(stock.__name__, (stock, base), {"settled_states": {}})
    own_name = {stock.__name__: lean}  # some tasks call their static methods through their class's name
    for key, member in vars(stock).items():
        if isinstance(member, FunctionType):
            setattr(lean, key, _with_fast_globals(member, own_name))
        elif isinstance(member, staticmethod):
            setattr(lean, key, staticmethod(_with_fast_globals(member.__func__, own_name)))
    return lean


def _with_fast_globals(function: Any, names: dict[str, Any]) -> FunctionType:
    """Copy a function. The copy has the same code, and finds `REPLACEMENTS` and `names` among its globals."""
    scope = function.__globals__ | REPLACEMENTS | names
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)


@functools.cache
def _physics_only_model(path: str) -> Any:
    """Load a model without its textures and purely visual meshes, which take most of its memory and loading time."""
    spec = mujoco.MjSpec.from_file(path)
    first_group, last_group = spec.compiler.inertiagrouprange
    for geom in list(spec.geoms):
        collides = geom.contype or geom.conaffinity
        has_mass = first_group <= geom.group <= last_group
        if not (geom.name or collides or has_mass):
            geom.delete()
    remove_textures_and_unused_meshes(spec)
    return spec.compile()


def remove_textures_and_unused_meshes(spec: Any) -> None:
    for material in spec.materials:
        material.textures = [""] * len(material.textures)
    used = {geom.meshname for geom in spec.geoms}
    unused_meshes = [mesh for mesh in spec.meshes if mesh.name and mesh.name not in used]
    for asset in [*spec.textures, *unused_meshes]:
        asset.delete()
