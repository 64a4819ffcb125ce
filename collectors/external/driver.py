"""The process of a task with `instances: 1`. It makes the task once, and runs it as a user's own loop would."""

import fcntl
import hashlib
import logging
import math
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import closing, suppress
from typing import IO

import numpy as np
from gymnasium.spaces import Box
from msgspec import convert
from msgspec.structs import replace

from collectors.client import CollectorClient
from collectors.external.episode import LiveEpisode
from mtsac.cli import common
from mtsac.envs import external
from mtsac.envs.env import Environment
from mtsac.envs.gym_env import seed_globals
from mtsac.envs.image_ranges import find_image_ranges
from mtsac.envs.info_keys import read_correction, read_success
from mtsac.envs.normalizers import find_normalizers, without
from mtsac.envs.probe import is_scored_at_the_end, time_limits
from mtsac.envs.suite import Suite
from mtsac.envs.task_set import suite_class
from mtsac.extensions import code
from mtsac.machine import state_folder
from mtsac.records.scores import Start
from mtsac.settings.schema import Config, External, Task
from mtsac.spaces.action_tree import mixed_tree

log = logging.getLogger("collectors.driver")


def play(env: Environment, episode: LiveEpisode, task: Task, suite: Suite) -> None:
    """Run one episode. A scored one has the start, the limits and the rule for success that any evaluator has."""
    if job := episode.assignment.job:
        start, limit, stops_at_success = job.plan.start(job.first), job.plan.max_steps, job.plan.stop_at_success
    else:
        start = Start(suite.config.start_seed, suite.training_goal(np.random.default_rng()))
        limit, stops_at_success = suite.config.train.episode_steps, False
    seed_globals(start.reset_seed)
    (observation, _), success = env.reset(seed=start.reset_seed), None
    tree = mixed_tree(env.action_space)
    for _ in range(min(limit, episode.max_steps)):
        action = episode.act(observation)
        if tree:  # in the types of the task's own space
            action = tree.unflatten(tree.flatten(action))
        observation, reward, terminated, truncated, info = env.step(action)
        if (correction := read_correction(info)) is not None:
            episode.correct(correction)
        episode.reward(np.asarray(reward, float).item())
        flag = read_success(info, may_count=bool(terminated or truncated) or task.success_at != "last")
        success = success or (success if flag is None else flag)
        if terminated or truncated or (success and stops_at_success):
            episode.end(observation, bool(terminated), success)
            return
    episode.cut(observation, success)


def drive(config: Config, task: Task, answers: IO[bytes]) -> None:
    """Make the task, tell the trainer its spaces, and then play episodes until the run ends."""
    suite = suite_class(task.suite)(config)
    with _exclusively(task), closing(suite.build(task)) as env:
        if task.unwrap is None:
            task = replace(task, unwrap=find_normalizers(env))
            env = without(task.unwrap or (), env)
        answers.write(pickle.dumps(task := _completed(env, task, config)))
        answers.flush()
        try:
            folder = pickle.load(sys.stdin.buffer)  # from our own parent
        except EOFError:
            return
        client = CollectorClient(folder, [task.name], trust_imports=True)
        trainer_has_left = threading.Event()

        def leave_with_the_trainer() -> None:
            os.read(0, 1)
            trainer_has_left.set()
            client.leave()

        threading.Thread(target=leave_with_the_trainer, daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: client.leave())
        try:
            for episode in client.episodes():
                play(env, episode, task, suite)
        finally:
            client.close(longest_wait=0 if trainer_has_left.is_set() else math.inf)


def _completed(env: Environment, task: Task, config: Config) -> Task:
    """Fill in the task's entry from all that can be known without a step."""
    actions = env.action_space
    if task.action_range and isinstance(actions, Box):
        low, high = (np.clip(end, actions.low.ravel(), actions.high.ravel()) for end in task.action_range)
        actions = Box(low.reshape(actions.shape), high.reshape(actions.shape), dtype=np.float64)
    limit = min(time_limits(env), default=config.train.episode_steps)
    external.spaces_of(declared := convert(external.declared(env.observation_space, actions, limit), External))
    has_begun = task.external is not None  # and then the run's networks are fixed
    image_ranges = task.image_ranges if has_begun else find_image_ranges(task, env.observation_space, lambda: env)
    return replace(
        task,
        external=declared,
        image_ranges=image_ranges,
        success_at=task.success_at or ("last" if is_scored_at_the_end(env) else "any"),
    )


def _exclusively(task: Task) -> IO[bytes]:
    """Lock the hardware. A killed trainer's driver may still be ending its episode, or another run may be using it."""
    (folder := state_folder() / "hardware").mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = (folder / hashlib.sha256(repr((task.suite, task.id, task.kwargs)).encode()).hexdigest()).open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        log.warning(f"task '{task.name}' is in use by another process, which this run waits for")
        fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def main() -> None:
    config, index, copy = pickle.load(sys.stdin.buffer)  # from our own parent
    common.set_quiet()
    with open(int(sys.argv[1]), "wb", buffering=0) as answers, code.pinned(copy):
        try:
            drive(config, config.tasks[index], answers)
        except Exception:
            with suppress(OSError):
                answers.write(pickle.dumps(traceback.format_exc()[-4000:]))
            sys.exit(1)


if __name__ == "__main__":
    common.main(main)
