"""Makes a run's tasks before it starts, and finds out what their entries do not say."""

import logging
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import numpy as np
from msgspec.structs import replace

from mtsac.envs.action_range import useful_range
from mtsac.envs.goals.trials import find_goal_rule
from mtsac.envs.key_order import list_keys
from mtsac.envs.normalizers import find_normalizers
from mtsac.envs.probe import TaskTraits
from mtsac.envs.spaces import spaces_of
from mtsac.envs.suite import Suite
from mtsac.envs.vector.suite import FirstMember
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.records.goal_rule import GoalRule
from mtsac.settings.schema import Task

log = logging.getLogger(__name__)


def completed(suite: Suite, task: Task) -> tuple[Task, TaskTraits]:
    """The entry with all that follows from the task as it is made."""
    traits = suite.traits(task)
    if task.unwrap is None and not suite.is_stock(task):
        with plugins.blamed(f"task '{task.name}': cannot make it"), closing(suite.build(task)) as env:
            task = replace(task, unwrap=find_normalizers(env.simulator.env if isinstance(env, FirstMember) else env))
        if task.unwrap:
            traits = suite.traits(task)
            log.info(f"task '{task.name}' runs without {' and '.join(task.unwrap)}: give its policy raw observations")
    spaces = spaces_of(task, traits)  # which refuses those that are not supported
    is_loop = task.external and not task.instances
    if task.action_range and (spaces.choices or is_loop):
        why = "its actions are Discrete" if spaces.choices else "'external' states its bounds"
        raise InputError(f"task '{task.name}': 'action_range' has no effect, since {why}. Remove it.")
    if task.success_at == "last" and is_loop:
        raise InputError(f"task '{task.name}': 'success_at' has no effect, since your loop says what succeeds.")
    if not (task.action_range or task.is_external) and (
        found := useful_range(task.name, traits, partial(suite.build, task))
    ):
        log.info(f"task '{task.name}' clips its actions, so the policy acts from {list(found[0])} to {list(found[1])}")  # type: ignore[arg-type]
        task = replace(task, action_range=found)
    if len(traits.time_limits) > 1 and traits.time_limits[0] > (limit := min(traits.time_limits)):
        log.info(
            f"task '{task.name}' ends after {limit:,} steps, before its outer limit of {traits.time_limits[0]:,}. "
            "To lift a registered limit, set 'max_episode_steps' in its kwargs."
        )
    if not traits.repeatable:
        log.warning(f"task '{task.name}' has randomness that no seed sets, so its scores will not repeat")
    with plugins.blamed(f"task '{task.name}' failed"):
        bounds = task.return_range or suite.return_range(task, traits)
    probed = replace(
        task,
        return_range=bounds,
        success_at="last" if traits.scored_at_the_end else "any",
        unwrap=(),
        keeps_state=traits.keeps_state,
    )
    return replace(task.filled_from(probed), observation_keys=list_keys(traits.observations) or None), traits


def goal_rule(suite: Suite, task: Task, traits: TaskTraits) -> GoalRule:
    if task.vector:
        return GoalRule().refused("it is a batched simulator, whose steps cannot be checked against other goals")
    if traits.shares_state:
        return GoalRule().refused("its instances share state, and hindsight needs one that is not running")
    (bounds,) = spaces_of(task, traits).tasks
    low, high = np.array(bounds.low), np.array(bounds.high)
    return find_goal_rule(partial(suite.build, task), suite.config.policy.action_repeat, low, high)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Undo what tasks do to this process's folder, random streams, signal handlers and handling of warnings."""
    folder, handlers = os.getcwd(), {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        with warnings.catch_warnings(), np.errstate(), ExitStack() as streams:
            streams.callback(random.setstate, random.getstate())
            streams.callback(np.random.set_state, np.random.get_state())
            if torch := sys.modules.get("torch"):
                streams.callback(torch.set_rng_state, torch.get_rng_state())
            yield
    finally:
        with suppress(OSError):  # it has been moved, with us in it
            os.chdir(folder)
        for number, handler in handlers.items():
            changed = handler is not None and signal.getsignal(number) != handler
            if changed and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)
