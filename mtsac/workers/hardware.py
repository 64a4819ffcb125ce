"""Starts the single process that owns a task with `instances: 1`, such as a real robot.

That process makes the task once, and then runs it as a client, like a user's own loop.
"""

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
    """The trainer's handle on the process that owns one piece of hardware.

    The process is never killed or replaced. However the trainer ends, the process finishes its episode and then exits.
    """

    def __init__(self, config: Config, task: int, code_copy: code.Copy) -> None:
        self._task_name = config.task_names[task]
        read_end, write_end = os.pipe()
        command, variables = processes.python("-m", "collectors.external.driver", str(write_end))
        self._process = subprocess.Popen(
            command, env=variables, stdin=subprocess.PIPE, pass_fds=[write_end], start_new_session=True
        )
        os.close(write_end)
        self._answers = open(read_end, "rb")  # noqa: SIM115
        self._send((config, task, code_copy))

    def completed_task(self) -> Task:
        """Wait until the task is made. Return its config entry, with its spaces and its time limit filled in."""
        if not isinstance(answer := self._receive(), Task):
            raise InputError(f"task '{self._task_name}': cannot make it: {answer}")
        return answer

    def begin(self, folder: Path) -> None:
        """Tell the process to join the run in this folder."""
        self._send(folder)

    def check(self) -> None:
        """Raise `RunError` if the process has failed."""
        if self._process.poll():
            raise RunError(
                f"task '{self._task_name}' failed, and hardware is not started again by itself: {self._receive()}"
            )

    def close(self) -> None:
        """Tell the process to stop, by closing its input, and wait until it has ended its episode."""
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            log.info(f"waiting for task '{self._task_name}' to end its episode")
            self._process.wait()
        self._answers.close()

    def _send(self, message: object) -> None:
        with suppress(BrokenPipeError):
            assert self._process.stdin
            self._process.stdin.write(pickle.dumps(message))
            self._process.stdin.flush()

    def _receive(self) -> object:
        with suppress(EOFError):
            return pickle.load(self._answers)  # safe, since only the trainer's own child writes to this pipe
        return f"its process ended with status {self._process.wait()}"


def start_hardware(config: Config, code_copy: code.Copy, stack: ExitStack) -> tuple[Config, list[Driver]]:
    """Start a driver for each task with `instances: 1`. Return the completed config, and the drivers."""
    tasks = list(config.tasks)
    drivers = []
    for index, task in enumerate(config.tasks):
        if task.instances:
            driver = stack.enter_context(closing(Driver(config, index, code_copy)))
            drivers.append(driver)
            tasks[index] = driver.completed_task()
            if task.unwrap is None and (names := tasks[index].unwrap):
                log.info(f"task '{task.name}' runs without {' and '.join(names)}: give its policy raw observations")
            if task.external and _as_plain_values(task.external) != _as_plain_values(tasks[index].external):
                raise InputError(
                    f"task '{task.name}' has other spaces, or another time limit, than when this run began."
                )
    if drivers:
        config = keys.amended(config, {"tasks": tasks})
    return config, drivers


def _as_plain_values(declared: object) -> object:
    """Turn declared spaces into dicts and lists, so that the order of their keys does not count."""
    return json.decode(json.encode(declared))
