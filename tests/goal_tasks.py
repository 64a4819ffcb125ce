"""Goal tasks, in the many ways in which people write them. `truth` is what each one's `step` does."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

KEYS = "achieved_goal", "desired_goal", "observation"


def near(achieved, desired):
    return np.linalg.norm(achieved - desired, axis=-1) < 0.15


class Point(gymnasium.Env):
    """A point on a plane gets -1 for each step away from its goal."""

    observation_space, action_space = Dict({key: Box(-9, 9, (2,)) for key in KEYS}), Box(-1, 1, (2,))

    def seen(self):
        return dict(zip(KEYS, (self.at.copy(), np.float32(self.goal), self.at.copy()), strict=True))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.uniform(-0.7, 0.7, (2, 2)).astype("f")
        return self.seen(), {}

    def compute_reward(self, achieved, desired, info):
        return near(achieved, desired) - 1.0

    def truth(self, at, goal, action):
        return float(self.compute_reward(at, goal, {})), False

    def step(self, action):
        self.at = np.float32(self.at + 0.2 * action)
        reward, terminated = self.truth(self.at, np.float32(self.goal), action)
        return self.seen(), reward, terminated, False, {"is_success": bool(near(self.at, np.float32(self.goal)))}


class Ends(Point):
    def truth(self, at, goal, action):
        return float(self.compute_reward(at, goal, {})), bool(near(at, goal))


class DenseAndEnds(Ends):
    def compute_reward(self, achieved, desired, info):
        return -np.linalg.norm(achieved - desired, axis=-1)


class Unflagged(DenseAndEnds):
    def step(self, action):
        return *super().step(action)[:4], {}


class Walled(Point):
    def truth(self, at, goal, action):
        crashed = bool(np.abs(at).max() > 1.2)
        return near(at, goal) - 1.0 - 50 * crashed, crashed


class FlatCrash(Point):
    """A crash pays its penalty in the place of the goal's reward."""

    def truth(self, at, goal, action):
        return (-50.0, True) if np.abs(at).max() > 1.2 else (near(at, goal) - 1.0, False)


class Bonus(Point):
    def truth(self, at, goal, action):
        return near(at, goal) * 11 - 1.0 - 0.1 * float(action @ action), False


class Abstract(Point):
    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError


class Batched(Point):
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
    def compute_terminated(self, achieved, desired, info):
        if near(achieved, desired):
            self.goal = self.np_random.uniform(-0.7, 0.7, 2).astype("f")
        return False

    def step(self, action):
        _, *rest = super().step(action)
        self.compute_terminated(self.at, self.goal, {})
        return self.seen(), *rest


class Leaks(Point):
    def seen(self):
        return super().seen() | {"observation": np.float32(self.goal - self.at)}


class Shaped(Point):
    def truth(self, at, goal, action):
        return near(at, goal) - 1.0 - float(np.linalg.norm(at - goal)), False


class ReadsItself(Point):
    def compute_reward(self, achieved, desired, info):
        return near(achieved, self.goal) - 1.0


class Raises(Point):
    def truth(self, at, goal, action):
        return -1.0, False

    def compute_reward(self, achieved, desired, info):
        raise KeyError("distance")


class Turncoat(Point):
    """Far into its episodes, and so after any trial, an arrival ends them."""

    def step(self, action):
        self.steps += 1
        seen, reward, _, _, _ = super().step(action)
        ends = self.steps > 25 and reward == 0
        return seen, reward, ends, False, {"is_success": ends}

    def reset(self, seed=None, options=None):
        self.steps = 0
        return super().reset(seed=seed)


class Switches(gymnasium.Env):
    observation_space, action_space = Dict({key: MultiBinary(4) for key in KEYS}), Box(-1, 1, (4,))

    def seen(self):
        return dict(zip(KEYS, (self.at.copy(), self.goal.copy(), self.at.copy()), strict=True))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.integers(0, 2, (2, 4), np.int8)
        return self.seen(), {}

    def compute_reward(self, achieved, desired, info):
        return np.all(achieved == desired) - 1.0

    def truth(self, at, goal, action):
        return np.all(at == goal) - 1.0, False

    def step(self, action):
        self.at[action.argmax()] ^= 1
        reward = self.compute_reward(self.at, self.goal, {})
        return self.seen(), reward, False, False, {"is_success": reward == 0}


class Ladder(Switches):
    observation_space, action_space = Dict({key: Discrete(9) for key in KEYS}), Box(-1, 1, (1,))

    def seen(self):
        return dict(zip(KEYS, (self.at, self.goal, self.at), strict=True))

    def reset(self, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.at, self.goal = self.np_random.choice(9, 2, replace=False).tolist()
        return self.seen(), {}

    def step(self, action):
        self.at = int(np.clip(self.at + np.sign(action[0]), 0, 8))
        return self.seen(), *self.truth(self.at, self.goal, action), False, {"is_success": self.at == self.goal}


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
    Switches,
    Ladder,
):
    gymnasium.register(f"Goal{kind.__name__}-v0", kind, max_episode_steps=20)
gymnasium.register("GoalTurncoat-v0", Turncoat, max_episode_steps=100)


def goal_task(kind, *wrappers, **kwargs):
    entries = [one if isinstance(one, dict) else {"class": f"goal_tasks:{one}"} for one in wrappers]
    return {"name": kind, "gym": f"goal_tasks:Goal{kind}-v0", "wrappers": entries, "kwargs": kwargs}


def stock(name, **kwargs):
    return {"class": f"gymnasium.wrappers:{name}", "kwargs": kwargs}
