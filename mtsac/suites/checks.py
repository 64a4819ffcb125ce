"""The check of a run's tasks before it starts: what it refuses, and what it warns of."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from mtsac.core.settings import Config
from mtsac.core.spec import Spaces
from mtsac.errors import InputError
from mtsac.suites.fitting import fitted
from mtsac.suites.probe import Traits
from mtsac.suites.spaces import shared_spaces
from mtsac.suites.task_set import TaskSet

log = logging.getLogger(__name__)

_LARGE_OBSERVATION = 1000.0


def check_tasks(config: Config) -> tuple[Config, Spaces]:
    """Return the config as these tasks need it, and their spaces."""
    traits = traits_of(config)
    spaces = shared_spaces(traits)
    if config.sac.hindsight and not any(one.has_goals for one in traits.values()):
        raise InputError(
            "'sac.hindsight' needs a task with Gymnasium's goal interface: a Dict observation with achieved_goal and "
            "desired_goal, and compute_reward. None of these has it."
        )
    for name, one in traits.items():
        if one.largest_observation > _LARGE_OBSERVATION and not config.policy.normalize:
            log.warning(
                f"task '{name}' observes numbers as large as {one.largest_observation:.3g}, and 'policy.normalize' "
                "is off. Networks learn badly on those: scale them to about 1."
            )
    if unrepeatable := [name for name, one in traits.items() if not one.repeatable]:
        log.warning(
            f"task '{unrepeatable[0]}' plays differently from one seed, so its scores will not repeat. It keeps state "
            "between episodes, as a normalising wrapper does ('policy.normalize' is for that), or its seed does not "
            "set all of its randomness."
        )
    return fitted(config, traits), spaces


def traits_of(config: Config, only: Sequence[int] = ()) -> dict[str, Traits]:
    suites, tasks = TaskSet(config).suite_of, config.tasks
    with undisturbed():
        return {tasks[index].name: suites[index].traits(tasks[index]) for index in only or range(len(tasks))}


@contextmanager
def undisturbed() -> Iterator[None]:
    """Undo what tasks do to this process's folder, signal handlers and handling of warnings."""
    folder, handlers = os.getcwd(), {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        with warnings.catch_warnings(), np.errstate():
            yield
    finally:
        with suppress(OSError):  # it has been moved, with us in it
            os.chdir(folder)
        for number, handler in handlers.items():
            changed = handler is not None and signal.getsignal(number) != handler
            if changed and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)
