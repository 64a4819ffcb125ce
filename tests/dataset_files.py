"""A small task, its demonstrations, and writers of those in other libraries' layouts."""

import json

import gymnasium
import h5py
import numpy as np
from gymnasium.spaces import Box

import mtsac
from benchmarks.reading import write_lerobot
from mtsac.agents.learner import policy_spec
from mtsac.config.settling import settle
from mtsac.datasets.demonstrations import Demonstrations


class Point(gymnasium.Env):
    """A point has to reach its goal. It gets `idle` at every other step, and 1 more there."""

    metadata = {"render_modes": [], "render_fps": 10}  # noqa: RUF012
    action_space = Box(-1, 1, (2,))

    def __init__(self, ends=True, idle=0.0, bound=5.0, scale=1.0):
        self.ends, self.idle, self.scale = ends, idle, scale
        self.observation_space = Box(-bound, bound, (4,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, -0.6, 2), self.np_random.uniform(0.6, 1, 2)
        return self.observe(), {}

    def observe(self):
        return np.float32(self.scale * np.append(self.place, self.goal))

    def step(self, action):
        self.place = self.place + 0.1 * action
        success = bool(np.linalg.norm(self.place - self.goal) < 0.1)
        return self.observe(), self.idle + success, success and self.ends, False, {"success": success}


gymnasium.register("FiledPoint-v0", Point, max_episode_steps=50)


def point(name="reach", **kwargs):
    return {"name": name, "gym": "dataset_files:FiledPoint-v0", "kwargs": kwargs}


def robot(observation=None, **more):
    """Return the same task, as one that runs in a user's own loop."""
    spaces = {"observation": observation or {"shape": [4]}, "action": {"shape": [2], "low": -1, "high": 1}}
    return {"name": "reach", "external": spaces | {"max_steps": 50} | more}


def demonstration(seed, further=0, away=False):
    """Play a shaky hand that goes to the goal and on for `further` steps, or that goes `away` for 20 steps."""
    env, rng = Point(), np.random.default_rng(seed)
    observations, actions, rewards = [env.reset(seed=seed)[0]], [], []
    while len(actions) < 20 if away else not any(rewards[: len(rewards) - further]):
        way = np.clip(6 * (env.goal - env.place), -0.7, 0.7)
        actions.append(np.clip((-way if away else way) + rng.normal(0, 0.2, 2), -1, 1))
        observation, reward, *_ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
    return {"observations": np.array(observations), "actions": np.float32(actions), "rewards": np.array(rewards)}


def demonstrations(count=8, **kwargs):
    return [demonstration(seed, **kwargs) for seed in range(count)]


def as_npz(folder, episodes):
    folder.mkdir(parents=True, exist_ok=True)
    for number, episode in enumerate(episodes):
        np.savez(folder / f"{number}.npz", **{key: value for key, value in episode.items() if value is not None})
    return folder


def end_to_end(episodes, **more):
    """Join episodes into flat columns without last observations. `more` computes columns from each episode."""
    rows = [
        episode | {"observations": episode["observations"][:-1]} | {key: make(episode) for key, make in more.items()}
        for episode in episodes
    ]
    return {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}


def at_step(step):
    """Return what makes a column of flags that is true only at this step."""
    return lambda episode: np.arange(len(episode["actions"])) == step % len(episode["actions"])


def as_lerobot(folder, episodes, version=2, rows=slice(-1), **info):
    names = {"observations": "observation.state", "actions": "action", "rewards": "next.reward"}
    episodes = (episode | {"observations": episode["observations"][rows]} for episode in episodes)
    write_lerobot(folder, ({names.get(key, key): value for key, value in e.items()} for e in episodes), version, **info)
    return folder


def as_hdf5(file, groups, attributes=None):
    """Write groups of arrays by their names, and attributes by their groups' names. A dict becomes JSON."""
    with h5py.File(file, "w") as opened:
        for name, arrays in groups.items():
            opened.require_group(name).update(arrays)
        for name, values in (attributes or {}).items():
            opened[name].attrs.update({key: json.dumps(v) if isinstance(v, dict) else v for key, v in values.items()})
    return file


def read(sources, settings):
    settled = settle(mtsac.load_config({"demonstrations": sources} | settings))
    return Demonstrations(settled.config, policy_spec(*settled[:2]), settled.traits, settled.goal_rules)


def trajectories(path, task=None, **source):
    """Read one source for one task, and return each episode's steps as replay gets them."""
    return [own for own, _ in read([{"path": str(path)} | source], {"tasks": [task or point()]}).chunks]


def assert_same_steps(found, episodes, first=0):
    """Assert that replay gets these episodes from step `first` on, each up to its terminal step."""
    assert len(found) == len(episodes)
    for own, episode in zip(found, episodes, strict=True):
        np.testing.assert_allclose(own.numbers[:-1], episode["observations"][first:-1], atol=1e-6)
        np.testing.assert_allclose(own.actions, episode["actions"][first:], atol=1e-6)
        assert (own.rewards.tolist(), own.terminated) == (episode["rewards"][first:].tolist(), (True,))
