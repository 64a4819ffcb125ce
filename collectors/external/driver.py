"""The process of a task with `instances: 1`. It makes the task once, and is a user's own loop around it."""

import fcntl
import hashlib
import logging
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import closing, suppress
from typing import IO, Any

import numpy as np
from gymnasium.spaces import Box
from msgspec import convert

from collectors.client import CollectorClient
from collectors.external.episode import Episode
from mtsac import cli
from mtsac.core.settings import Config, External, Task
from mtsac.machine import state_folder
from mtsac.suites import external
from mtsac.suites.env import CORRECTION, Environment, flag_in
from mtsac.suites.probe import time_limits
from mtsac.suites.task_set import suite_class

log = logging.getLogger("collectors.driver")


def play(env: Environment, episode: Episode, task: Task) -> None:
    (observation, _), success = env.reset(), None
    for _ in range(episode.max_steps):
        observation, reward, terminated, truncated, info = env.step(episode.act(observation))
        if info.get(CORRECTION) is not None:
            episode.correct(info[CORRECTION])
        episode.reward(np.asarray(reward, float).item())
        if (flag := flag_in(info)) is not None:
            success = flag or bool(success and task.success_at != "last")
        if terminated or truncated:
            break
    episode.end(observation, terminated, success)


def drive(config: Config, task: Task, answers: IO[bytes]) -> None:
    with _exclusively(task), closing(suite_class(task.suite)(config).build(task)) as env:
        answers.write(pickle.dumps(_declared(env, task, config)))
        answers.flush()
        try:
            folder = pickle.load(sys.stdin.buffer)  # from our own parent
        except EOFError:
            return
        with CollectorClient(folder, [task.name], trust_imports=True) as client:

            def leave_with_the_trainer() -> None:
                os.read(0, 1)
                client.leave()

            threading.Thread(target=leave_with_the_trainer, daemon=True).start()
            signal.signal(signal.SIGTERM, lambda *_: client.leave())
            for episode in client.episodes():
                play(env, episode, task)


def _declared(env: Environment, task: Task, config: Config) -> dict[str, Any]:
    actions = env.action_space
    if task.action_range and isinstance(actions, Box):
        low, high = (np.clip(end, actions.low.ravel(), actions.high.ravel()) for end in task.action_range)
        actions = Box(low.reshape(actions.shape), high.reshape(actions.shape), dtype=np.float64)
    limit = min(time_limits(env), default=config.train.episode_steps)
    external.spaces_of(convert(found := external.declared(env.observation_space, actions, limit), External))
    return found


def _exclusively(task: Task) -> IO[bytes]:
    """A killed trainer's driver may still be ending its episode, or another run may have the same hardware."""
    (folder := state_folder() / "hardware").mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = (folder / hashlib.sha256(repr((task.suite, task.id, task.kwargs)).encode()).hexdigest()).open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        log.warning(f"task '{task.name}' is in use by another process, which this run waits for")
        fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def main() -> None:
    config, index = pickle.load(sys.stdin.buffer)  # from our own parent
    cli.set_quiet()
    with open(int(sys.argv[1]), "wb", buffering=0) as answers:
        try:
            drive(config, config.tasks[index], answers)
        except Exception:
            with suppress(OSError):
                answers.write(pickle.dumps(traceback.format_exc()[-4000:]))
            sys.exit(1)


if __name__ == "__main__":
    cli.main(main)
