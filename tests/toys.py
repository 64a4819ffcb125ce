"""Tiny tasks. Importing this registers the tasks."""

import os
import time

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple


class Target(gymnasium.Env):
    """A reward for acting near a point that moves with the observation. Where that is 1, the point is `goal`."""

    def __init__(
        self, goal=0.5, low=-1.0, high=1.0, length=10, flag=None, delay=0.0, shape=(2,), dtype="float32", lean=0.1
    ):
        self.observation_space = Box(0, 255, tuple(shape), np.dtype(dtype).type)
        self.action_space = Box(low, high, (1,), np.float32)
        self.goal, self.width, self.length, self.flag, self.lean = goal, high - low, length, flag, lean
        self.delay = delay

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.seen = self.np_random.uniform(0, 2, self.observation_space.shape).astype(self.observation_space.dtype)
        return self.seen.copy()

    def miss(self, action):
        return abs((float(action[0]) - self.goal) / self.width - self.lean * (float(self.seen.flat[0]) - 1))

    def step(self, action):
        assert self.action_space.contains(action)
        if self.delay:
            time.sleep(self.delay)
        self.steps += 1
        miss = self.miss(action)
        info = {"miss": miss} | ({self.flag: miss < 0.15} if self.flag else {})
        return self.observe(), 1 - 2 * miss, False, self.steps >= self.length, info


class Pick(Target):
    """The same, with three discrete actions that start at 1."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.action_space = Discrete(3, start=1)

    def miss(self, action):
        return 0.5 * (action != self.goal)


class Steady(Target):
    """A reward of 1 for anything, ending by truncation or in a terminal step."""

    def __init__(self, terminal, **kwargs):
        super().__init__(**kwargs)
        self.terminal = terminal

    def step(self, action):
        observation, _, _, over, _ = super().step(action)
        return observation, 1.0, over and self.terminal, over and not self.terminal, {}


class Unpaid(Target):
    def step(self, action):
        observation, _, _, over, _ = super().step(action)
        return observation, 0.0, False, over, {}


class Counting(Target):
    """Observes (a number for the episode, the step), and pays the step."""

    def reset(self, seed=None, options=None):
        self.episode = seed % 100_000
        return super().reset(seed=seed)

    def observe(self):
        self.seen = np.array([self.episode, self.steps], np.float32)
        return self.seen

    def step(self, action):
        observation, _, _, over, _ = super().step(action)
        return observation, float(self.steps), False, over, {}


class Delayed(gymnasium.Env):
    """Pays for acting near `goal`, but `delay` steps later. It observes the rewards that it owes.

    No return over `delay` steps depends on its first action, so only a learner that bootstraps finds the goal.
    """

    def __init__(self, goal, delay=1, choices=None):
        self.goal, self.delay, self.choices = goal, delay, choices
        self.observation_space = Box(-2, 2, (delay,))
        self.action_space = Discrete(choices) if choices else Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.owed, self.steps = np.zeros(self.delay, "f"), 0
        return self.owed, {}

    def step(self, action):
        earned = 0.5 - (action != self.goal) if self.choices else 1 - 2 * abs(action[0] - self.goal)
        reward, self.owed, self.steps = float(self.owed[0]), np.float32([*self.owed[1:], earned]), self.steps + 1
        return self.owed, reward, False, False, {}


gymnasium.register("Delayed-v0", Delayed, max_episode_steps=40)


class Thrifty(Target):
    """Writes each observation into one array."""

    seen = None

    def observe(self):
        self.seen = np.zeros(2, "f") if self.seen is None else self.seen
        self.seen[:] = self.np_random.uniform(0, 2, 2)
        return self.seen


class Flash(Target):
    """Succeeds at its third step only."""

    def step(self, action):
        observation, reward, _, over, _ = super().step(action)
        return observation, reward, False, over, {"success": float(self.steps == 3)}


class Faulty(Target):
    """Goes wrong at its fourth step: in a share of its episodes, or once for each time that `trigger` is made."""

    def __init__(self, fault, share=1.0, trigger=None, **kwargs):
        super().__init__(**kwargs)
        self.fault, self.share, self.trigger = fault, share, trigger

    def step(self, action):
        observation, reward, _, over, info = super().step(action)
        if self.steps == 4 and self.is_due():
            match self.fault:
                case "raise":
                    raise ZeroDivisionError("the toy broke")
                case "hang":
                    time.sleep(3600)
                case "exit":
                    os._exit(3)
                case "observation":
                    observation = observation * np.nan
                case "reward":
                    reward = np.inf
        return observation, reward, False, over, info

    def is_due(self):
        if self.trigger is None:
            return self.np_random.random() < self.share
        try:
            os.unlink(self.trigger)
        except FileNotFoundError:
            return False
        return True


class Wide(Target):
    """Has further action dimensions, which should all be `-goal`."""

    def __init__(self, joints=3, **kwargs):
        super().__init__(**kwargs)
        self.action_space = Box(-1, 1, (joints,), np.float32)

    def miss(self, action):
        return (super().miss(action) + float(np.abs(action[1:] + self.goal).mean()) / 2) / 2


class Nested(Target):
    """Its observation has parts, and one of them says whether the goal is mirrored."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.observation_space = Dict(
            {"side": Discrete(2, start=1), "rest": Tuple([Box(0, 2, ()), MultiDiscrete([2, 3])])}, sort_keys=False
        )

    def observe(self):
        self.side = int(self.np_random.integers(1, 3))
        return {"rest": (np.float32(1), np.array([1, 2])), "side": self.side}

    def miss(self, action):
        return abs(float(action[0]) - self.goal * (-1) ** self.side) / 2


class Pairs(Target):
    def __init__(self):
        super().__init__()
        self.observation_space = Tuple([Box(0, 2, (2,))] * 2)

    def observe(self):
        self.seen = self.np_random.uniform(0, 2, (2, 2)).astype("f")
        return tuple(self.seen)


class Reach(gymnasium.Env):
    """Gymnasium's goal interface: a point has to come very near its goal, and gets -1 for every step that it is not."""

    observation_space = Dict({key: Box(-9, 9, (2,)) for key in ("observation", "achieved_goal", "desired_goal")})
    action_space = Box(-1, 1, (2,))

    def compute_reward(self, achieved, desired, info):
        return -float(np.abs(achieved - desired).max() > 0.15)

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype("f")
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.place, self.steps = self.place + 0.3 * action, self.steps + 1
        reward = self.compute_reward(self.place, self.goal, {})
        return self.observe(), reward, False, self.steps == 10, {"is_success": reward == 0}


class Trap(gymnasium.Env):
    """A point is paid for staying at 0. Some large steps to the right, it succeeds and gets more.

    That place opens only once a policy has had the time to settle at 0, or an untrained one would stumble on it.
    """

    steps_until_it_opens = 0

    observation_space = action_space = Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = 0.0, 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.place, self.steps = float(np.clip(self.place + 0.2 * action[0], -1, 1)), self.steps + 1
        Trap.steps_until_it_opens -= 1
        success = self.place > 0.35 and Trap.steps_until_it_opens < 0
        reward = 4.0 if success else 1 - abs(self.place)
        return np.float32([self.place]), reward, False, self.steps == 20, {"success": success}


class Sprint(gymnasium.Env):
    """Effort pays at once, and uses up strength. With a horizon of 10 steps it is best to sprint, and with 50 not."""

    observation_space, action_space = Box(-1, 1, (1,)), Box(-1, 1, (2,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.strength, self.steps = 1.0, 0
        return np.float32([self.strength]), {}

    def step(self, action):
        effort, technique = ((1 + action) / 2).tolist()
        reward = self.strength * technique * (1 + 3 * effort)
        self.strength *= 1 - 0.2 * effort
        self.steps += 1
        return np.float32([self.strength]), reward, False, self.steps == 50, {}


gymnasium.register("Sprint-v0", Sprint)


class Odd(Target):
    def __init__(self, part):
        super().__init__()
        if part == "observations":
            self.observation_space = Dict(words=Text(5))
        else:
            self.action_space = Text(5)


for kind in (Target, Pick, Steady, Unpaid, Counting, Thrifty, Flash, Faulty, Wide, Nested, Pairs, Reach, Trap, Odd):
    gymnasium.register(f"{kind.__name__}-v0", kind)


class Corridor(gymnasium.Env):
    """Pays only for coming to a small place, far away, which chance does not find."""

    observation_space = Dict({"place": Box(-9, 9, (2,)), "side": Box(-1, 1, (1,))})
    action_space = Box(-2, 2, (2,))

    def __init__(self, dense=False):
        self.dense = dense

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.side = self.np_random.uniform(-0.2, 0.2, 2), self.np_random.choice([-1.0, 1], 1)
        return self.observe(), {}

    def observe(self):
        return {"place": self.place.astype("f"), "side": self.side.astype("f")}

    def expert(self):
        return np.clip(2 * (np.array([4, 4 * self.side[0]]) - self.place), -2, 2)

    def step(self, action):
        self.place = self.place + 0.25 * action
        distance = np.abs(self.place - [4, 4 * self.side[0]]).max()
        success = bool(distance < 0.5)
        return self.observe(), -distance if self.dense else float(success), success, False, {"success": success}


gymnasium.register("Corridor-v0", "toys:Corridor", max_episode_steps=16)


class Hardware(Target):
    """Writes down all that is done to it. Somebody takes over at the third step of every so many episodes."""

    def __init__(self, diary, breaks_after=None, helped_every=2):
        super().__init__(flag="success", length=5, delay=0.01, lean=0)
        self.diary, self.episodes, self.breaks_after = open(diary, "a", buffering=1), 0, breaks_after  # noqa: SIM115
        self.diary.write("M")
        self.helped_every = helped_every

    def reset(self, seed=None, options=None):
        self.episodes += 1
        assert self.episodes != self.breaks_after, "the arm is stuck"
        print(" ", end="", file=self.diary, flush=True)
        return super().reset(seed=seed)

    def step(self, action):
        is_due = self.steps == 2 and (self.episodes - 1) % self.helped_every == 0
        helped = {"intervene_action": np.float32([0.5])} if is_due else {}
        print("s", end="", file=self.diary, flush=True)
        *result, info = super().step(helped.get("intervene_action", action))
        return *result, info | helped

    def close(self):
        print(" C", end="", file=self.diary, flush=True)


gymnasium.register("Hardware-v0", Hardware, max_episode_steps=5)


class Spot(gymnasium.Env):
    """A reward for pointing at a bright square. Its `place` is a part too, unless the image is `alone`."""

    action_space = Box(-1, 1, (1,))

    def __init__(self, size=32, alone=False, channels_first=False, sign=1):
        image = Box(0, 255, (3, size, size) if channels_first else (size, size, 3), np.uint8)
        parts = {"camera": image, "noise": Box(-1, 1, (2,)), "place": Box(-1, 1, (1,))}
        self.observation_space = image if alone else Dict(parts)
        self.size, self.alone, self.channels_first, self.sign = size, alone, channels_first, sign

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.place, image = self.np_random.uniform(-0.7, 0.7), np.zeros((self.size, self.size, 3), np.uint8)
        row, column, radius = self.size // 2, round((self.place + 1) * self.size / 2), self.size // 8
        image[row - radius : row + radius, column - radius : column + radius] = 250, 120, 30
        image = image.transpose(2, 0, 1) if self.channels_first else image
        noise, place = self.np_random.uniform(-1, 1, 2).astype(np.float32), np.float32([self.place])
        return image if self.alone else {"camera": image, "noise": noise, "place": place}

    def step(self, action):
        miss, self.steps = abs(float(action[0]) - self.sign * self.place), self.steps + 1
        return self.observe(), 1 - miss, False, self.steps == 10, {}


gymnasium.register("Spot-v0", Spot)


class Sized(Target):
    """Has observations and actions of any width."""

    def __init__(self, observations, actions, discrete):
        super().__init__(shape=(observations,))
        self.action_space = Discrete(actions) if discrete else Box(-1, 1, (actions,), np.float32)

    def miss(self, action):
        return abs(float(np.sum(action)))


gymnasium.register("Sized-v0", Sized)
