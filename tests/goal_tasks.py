"""Goal-conditioned tasks, in the many ways in which people write them.

A task's `truth` returns the reward and the termination that its `step` gives at a position, for any goal.
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

KEYS = "achieved_goal", "desired_goal", "observation"


def near(achieved, desired):
    return np.linalg.norm(achieved - desired, axis=-1) < 0.15


class Point(gymnasium.Env):
    """A point on a plane gets -1 for each step away from its goal."""

    observation_space, action_space = Dict({key: Box(-9, 9, (2,)) for key in KEYS}), Box(-1, 1, (2,))

    def observe(self):
        return dict(zip(KEYS, (self.at.copy(), np.float32(self.goal), self.at.copy()), strict=True))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.uniform(-0.7, 0.7, (2, 2)).astype("f")
        return self.observe(), {}

    def compute_reward(self, achieved, desired, info):
        return near(achieved, desired) - 1.0

    def truth(self, at, goal, action):
        return float(self.compute_reward(at, goal, {})), False

    def step(self, action):
        self.at = np.float32(self.at + 0.2 * action)
        reward, terminated = self.truth(self.at, np.float32(self.goal), action)
        return self.observe(), reward, terminated, False, {"is_success": bool(near(self.at, np.float32(self.goal)))}


class Ends(Point):
    """Reaching the goal ends the episode."""

    def truth(self, at, goal, action):
        return float(self.compute_reward(at, goal, {})), bool(near(at, goal))


class DenseAndEnds(Ends):
    def compute_reward(self, achieved, desired, info):
        return -np.linalg.norm(achieved - desired, axis=-1)


class Unflagged(DenseAndEnds):
    """Reports no success."""

    def step(self, action):
        return *super().step(action)[:4], {}


class Walled(Point):
    """A crash into the wall ends the episode, and costs 50 on top of the goal's reward."""

    def truth(self, at, goal, action):
        crashed = bool(np.abs(at).max() > 1.2)
        return near(at, goal) - 1.0 - 50 * crashed, crashed


class FlatCrash(Point):
    """A crash pays its penalty in the place of the goal's reward."""

    def truth(self, at, goal, action):
        return (-50.0, True) if np.abs(at).max() > 1.2 else (near(at, goal) - 1.0, False)


class Bonus(Point):
    """Pays a bonus at the goal and charges for control, neither of which compute_reward knows."""

    def truth(self, at, goal, action):
        return near(at, goal) * 11 - 1.0 - 0.1 * float(action @ action), False


class Abstract(Point):
    """Leaves compute_terminated unimplemented, as subclasses of GoalEnv may."""

    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError


class Batched(Point):
    """Its compute_reward takes only batches."""

    def compute_reward(self, achieved, desired, info):
        return (np.linalg.norm(achieved - desired, axis=1) < 0.15) - 1.0

    def truth(self, at, goal, action):
        return self.compute_reward(at[None], goal[None], [{}]).item(), False


class Scalars(Ends):
    """It keeps its goal as two numbers."""

    goal = property(
        lambda self: (self.x, self.y), lambda self, goal: vars(self).update(x=float(goal[0]), y=float(goal[1]))
    )


class Hidden(Point):
    """Its goal cannot be set from outside, and all follows from compute_reward."""

    goal = property(lambda self: np.frombuffer(self.raw, "f"), lambda self, goal: vars(self).update(raw=goal.tobytes()))

    def truth(self, at, goal, action):
        reward = float(self.compute_reward(at, goal, {}))
        return reward, reward == 0


class Redraws(Point):
    """Draws a new goal when the goal is reached, inside compute_terminated."""

    def compute_terminated(self, achieved, desired, info):
        if near(achieved, desired):
            self.goal = self.np_random.uniform(-0.7, 0.7, 2).astype("f")
        return False

    def step(self, action):
        _, *rest = super().step(action)
        self.compute_terminated(self.at, self.goal, {})
        return self.observe(), *rest


class Leaks(Point):
    """Shows its goal under another observation key too."""

    def observe(self):
        return super().observe() | {"observation": np.float32(self.goal - self.at)}


class Shaped(Point):
    """Adds a reward that depends on the goal, and that compute_reward leaves out."""

    def truth(self, at, goal, action):
        return near(at, goal) - 1.0 - float(np.linalg.norm(at - goal)), False


class ReadsItself(Point):
    """Its compute_reward ignores the goal that it is given."""

    def compute_reward(self, achieved, desired, info):
        return near(achieved, self.goal) - 1.0


class Raises(Point):
    def truth(self, at, goal, action):
        return -1.0, False

    def compute_reward(self, achieved, desired, info):
        raise KeyError("distance")


class ReadsInfo(Point):
    """Its compute_reward needs the step's `info`."""

    def compute_reward(self, achieved, desired, info):
        return info["scale"] * super().compute_reward(achieved, desired, info)

    def truth(self, at, goal, action):
        return near(at, goal) - 1.0, False

    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"scale": 1.0}


class NoComputeReward(gymnasium.Env):
    """Observes both goals, and has no compute_reward."""

    observation_space, action_space = Point.observation_space, Point.action_space

    def __init__(self):
        self.point = Point()

    def reset(self, seed=None, options=None):
        return self.point.reset(seed)

    def step(self, action):
        return self.point.step(action)


class EndsLate(Point):
    """Reaching the goal ends an episode only after step 25, which is later than any trial looks."""

    def step(self, action):
        self.steps += 1
        observation, reward, _, _, _ = super().step(action)
        ends = self.steps > 25 and reward == 0
        return observation, reward, ends, False, {"is_success": ends}

    def reset(self, seed=None, options=None):
        self.steps = 0
        return super().reset(seed=seed)


class Switches(gymnasium.Env):
    """Its goals are bits, which a continuous action flips."""

    observation_space, action_space = Dict({key: MultiBinary(4) for key in KEYS}), Box(-1, 1, (4,))

    def observe(self):
        return dict(zip(KEYS, (self.at.copy(), self.goal.copy(), self.at.copy()), strict=True))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.integers(0, 2, (2, 4), np.int8)
        return self.observe(), {}

    def compute_reward(self, achieved, desired, info):
        return np.all(achieved == desired) - 1.0

    def truth(self, at, goal, action):
        return np.all(at == goal) - 1.0, False

    def step(self, action):
        self.at[action.argmax()] ^= 1
        reward = self.compute_reward(self.at, self.goal, {})
        return self.observe(), reward, False, False, {"is_success": reward == 0}


class BitFlip(Switches):
    """The task of Andrychowicz et al. (2017). Each Discrete action flips one bit, until all bits match the goal."""

    def __init__(self, bits=4, first_action=0):
        self.observation_space = Dict({key: MultiBinary(bits) for key in KEYS})
        self.action_space = Discrete(bits, start=first_action)

    def reset(self, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.at, self.goal = self.np_random.integers(0, 2, (2, self.action_space.n), np.int8)
        self.goal[0] = 1 - self.at[0]  # so that no episode starts at its goal
        return self.observe(), {}

    def step(self, action):
        self.at[action - self.action_space.start] ^= 1
        reward = self.compute_reward(self.at, self.goal, {})
        return self.observe(), reward, bool(reward == 0), False, {"is_success": reward == 0}


class Ladder(Switches):
    """Its goals are Discrete."""

    observation_space, action_space = Dict({key: Discrete(9) for key in KEYS}), Box(-1, 1, (1,))

    def observe(self):
        return dict(zip(KEYS, (self.at, self.goal, self.at), strict=True))

    def reset(self, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.at, self.goal = self.np_random.choice(9, 2, replace=False).tolist()
        return self.observe(), {}

    def step(self, action):
        self.at = int(np.clip(self.at + np.sign(action[0]), 0, 8))
        return self.observe(), *self.truth(self.at, self.goal, action), False, {"is_success": self.at == self.goal}


class Scaled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 3 * reward + 1


class EndOnSuccess(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward + 5 * info["is_success"], terminated or info["is_success"], truncated, info


class Noisy(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation | {"observation": observation["observation"] + np.float32(np.random.normal(size=2))}


for kind in (
    Point,
    Ends,
    DenseAndEnds,
    Unflagged,
    Walled,
    FlatCrash,
    Bonus,
    Abstract,
    Batched,
    Scalars,
    Hidden,
    Redraws,
    Leaks,
    Shaped,
    ReadsItself,
    Raises,
    ReadsInfo,
    NoComputeReward,
    BitFlip,
    Switches,
    Ladder,
):
    gymnasium.register(f"Goal{kind.__name__}-v0", kind, max_episode_steps=20)
gymnasium.register("GoalEndsLate-v0", EndsLate, max_episode_steps=100)


def goal_task(kind, *wrappers, **kwargs):
    """Return a config's entry for a task of this module. A wrapper is a class name from here, or a whole entry."""
    entries = [entry if isinstance(entry, dict) else {"class": f"goal_tasks:{entry}"} for entry in wrappers]
    return {"name": kind, "gym": f"goal_tasks:Goal{kind}-v0", "wrappers": entries, "kwargs": kwargs}


def stock(name, **kwargs):
    """Return the entry for one of Gymnasium's own wrappers."""
    return {"class": f"gymnasium.wrappers:{name}", "kwargs": kwargs}
