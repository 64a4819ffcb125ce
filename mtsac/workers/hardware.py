"""Starts the one process that makes a task with `instances: 1`, and then runs it as a user's own loop would."""

import logging
import os
import pickle
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from msgspec import json

from mtsac import processes
from mtsac.errors import InputError, RunError
from mtsac.extensions import code
from mtsac.settings import keys
from mtsac.settings.schema import Config, Task

log = logging.getLogger(__name__)


class Driver:
    """It is never killed or replaced. However the trainer ends, it finishes its episode, and then leaves."""

    def __init__(self, config: Config, task: int, copy: code.Copy) -> None:
        self._name, (ours, theirs) = config.task_names[task], os.pipe()
        command, environment = processes.python("-m", "collectors.external.driver", str(theirs))
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, pass_fds=[theirs], start_new_session=True
        )
        os.close(theirs)
        self._answers = open(ours, "rb")  # noqa: SIM115
        self._tell((config, task, copy))

    def completed_task(self) -> Task:
        """Wait until the task is made, and return its entry with what it has turned out to be."""
        if not isinstance(answer := self._answer(), Task):
            raise InputError(f"task '{self._name}': cannot make it: {answer}")
        return answer

    def begin(self, folder: Path) -> None:
        self._tell(folder)

    def check(self) -> None:
        if self._process.poll():
            raise RunError(f"task '{self._name}' failed, and hardware is not started again by itself: {self._answer()}")

    def close(self) -> None:
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            log.info(f"waiting for task '{self._name}' to end its episode")
            self._process.wait()
        self._answers.close()

    def _tell(self, message: object) -> None:
        with suppress(BrokenPipeError):
            assert self._process.stdin
            self._process.stdin.write(pickle.dumps(message))
            self._process.stdin.flush()

    def _answer(self) -> object:
        with suppress(EOFError):
            return pickle.load(self._answers)  # from our own child
        return f"its process ended with status {self._process.wait()}"


def start_hardware(config: Config, copy: code.Copy, stack: ExitStack) -> tuple[Config, list[Driver]]:
    """The config, with what each such task has turned out to be."""
    tasks, drivers = list(config.tasks), []
    for index, task in enumerate(config.tasks):
        if task.instances:
            drivers.append(driver := stack.enter_context(closing(Driver(config, index, copy))))
            tasks[index] = driver.completed_task()
            if task.unwrap is None and (names := tasks[index].unwrap):
                log.info(f"task '{task.name}' runs without {' and '.join(names)}: give its policy raw observations")
            if task.external and _plain(task.external) != _plain(tasks[index].external):
                raise InputError(
                    f"task '{task.name}' has other spaces, or another time limit, than when this run began."
                )
    return keys.amended(config, {"tasks": tasks}) if drivers else config, drivers


def _plain(declared: object) -> object:
    """Turn declared spaces into dicts and lists, so that the order of their keys does not count."""
    return json.decode(json.encode(declared))
