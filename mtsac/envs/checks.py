"""Makes each task before a run starts, checks it, and fills in what its entry in the config does not say."""

import logging
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import numpy as np
from msgspec.structs import replace

from mtsac.envs.action_range import find_useful_range
from mtsac.envs.goals.trials import find_goal_rule
from mtsac.envs.image_ranges import find_image_ranges
from mtsac.envs.key_order import list_keys
from mtsac.envs.normalizers import find_normalizers
from mtsac.envs.probe import TaskTraits
from mtsac.envs.spaces import spaces_of
from mtsac.envs.suite import Suite
from mtsac.envs.vector.suite import FirstSubEnvironment
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.records.goal_rule import GoalRule
from mtsac.settings.schema import Config, Task, is_callable_name

log = logging.getLogger(__name__)


def completed(suite: Suite, task: Task) -> tuple[Task, TaskTraits]:
    """Probe a task. Return its entry with the unstated keys filled in, and its traits."""
    traits = suite.traits(task)
    if task.unwrap is None and not suite.is_stock(task):
        task = replace(task, unwrap=_normalizers_of(suite, task))
        if task.unwrap:
            traits = suite.traits(task)
            log.info(f"task '{task.name}' runs without {' and '.join(task.unwrap)}: give its policy raw observations")
    task = replace(task, image_ranges=find_image_ranges(task, traits.observations, partial(suite.build, task)))
    _refuse_keys_without_effect(task, traits)
    if not (task.action_range or task.is_external):
        task = _with_useful_action_range(suite, task, traits)
    _report_surprises(task, traits)

    with plugins.blamed(f"task '{task.name}' failed"):
        return_range = task.return_range or suite.return_range(task, traits)
    probed = replace(
        task,
        return_range=return_range,
        success_at="last" if traits.scored_at_the_end else "any",
        unwrap=(),
        keeps_state=traits.keeps_state,
        shares_state=traits.shares_state or None,
    )
    return replace(task.filled_from(probed), observation_keys=list_keys(traits.observations) or None), traits


def probed_again(suite: Suite, task: Task) -> tuple[Task, TaskTraits]:
    """Probe a task of a resumed run. Its entry is complete, except that runs before format 4 lack `shares_state`."""
    traits = suite.traits(task)
    if task.shares_state is None and traits.shares_state:
        task = replace(task, shares_state=True)
    return task, traits


def goal_rule(suite: Suite, task: Task, traits: TaskTraits) -> GoalRule:
    """Find the hindsight rule of a task that observes goals. If it cannot have hindsight, the rule says why."""
    if task.instances:
        reason = "it has 'instances: 1', and hindsight needs a second instance to compute rewards for other goals"
    elif task.external:
        reason = "it runs in your own loop, so the trainer has no compute_reward to call for other goals"
    elif task.vector:
        reason = "it is a batched simulator, whose steps cannot be checked against other goals"
    elif suite.config.policy.base or _has_teacher_that_needs_observations(suite.config):
        reason = "its base or its teacher would have to be asked again for each other goal"
    elif task.shares_state:
        reason = "its instances share state, and hindsight needs a second instance that is not running"
    else:
        (bounds,) = spaces_of(task, traits).tasks
        return find_goal_rule(partial(suite.build, task), suite.config.policy.action_repeat, bounds)
    return GoalRule().refused(reason)


def _has_teacher_that_needs_observations(config: Config) -> bool:
    teacher = config.train.teacher or ""
    return is_callable_name(teacher) or teacher.lower().endswith(".onnx")


def require_task_for_hindsight(names: Sequence[str], rules: Mapping[int, GoalRule]) -> None:
    """Refuse a stated `sac.hindsight` if no task can have hindsight. `rules` is keyed by the index into `names`."""
    if not rules:
        raise InputError(
            "'sac.hindsight' needs a task with Gymnasium's goal interface: a Dict observation with achieved_goal and "
            "desired_goal, and compute_reward. None of these has it."
        )
    if all(rule.refusal for rule in rules.values()):
        reasons = "; ".join(f"task '{names[task]}' cannot have it: {rule.refusal}" for task, rule in rules.items())
        raise InputError(f"'sac.hindsight' has no effect, since {reasons}. Remove it.")


@contextmanager
def undisturbed() -> Iterator[None]:
    """Undo what tasks do to this process: its working directory, random generators, signal handlers and warnings."""
    directory = os.getcwd()
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        with warnings.catch_warnings(), np.errstate(), ExitStack() as generators:
            generators.callback(random.setstate, random.getstate())
            generators.callback(np.random.set_state, np.random.get_state())
            if torch := sys.modules.get("torch"):
                generators.callback(torch.set_rng_state, torch.get_rng_state())
            yield
    finally:
        with suppress(OSError):  # the directory may have been moved or deleted meanwhile
            os.chdir(directory)
        for number, handler in handlers.items():
            changed = handler is not None and signal.getsignal(number) != handler
            if changed and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)


def _normalizers_of(suite: Suite, task: Task) -> tuple[str, ...]:
    with plugins.blamed(f"task '{task.name}': cannot make it"), closing(suite.build(task)) as env:
        return find_normalizers(env.simulator.env if isinstance(env, FirstSubEnvironment) else env)


def _refuse_keys_without_effect(task: Task, traits: TaskTraits) -> None:
    spaces = spaces_of(task, traits)  # this also refuses spaces that are not supported
    is_users_loop = task.external and not task.instances
    is_discrete = spaces.action_tree.is_choice.all()
    if task.action_range and (is_discrete or is_users_loop):
        reason = "its actions are Discrete" if is_discrete else "'external' states its bounds"
        raise InputError(f"task '{task.name}': 'action_range' has no effect, since {reason}. Remove it.")
    if task.success_at == "last" and is_users_loop:
        raise InputError(f"task '{task.name}': 'success_at' has no effect, since your loop says what succeeds.")


def _with_useful_action_range(suite: Suite, task: Task, traits: TaskTraits) -> Task:
    useful_range = find_useful_range(task.name, traits, partial(suite.build, task))
    if useful_range is None:
        return task
    low, high = useful_range
    log.info(f"task '{task.name}' clips its actions, so the policy acts from {list(low)} to {list(high)}")
    return replace(task, action_range=useful_range)


def _report_surprises(task: Task, traits: TaskTraits) -> None:
    limits = traits.time_limits
    if limits and limits[0] > min(limits):
        log.info(
            f"task '{task.name}' ends after {min(limits):,} steps, before its outer limit of {limits[0]:,}. "
            "To lift a registered limit, set 'max_episode_steps' in its kwargs."
        )
    if not traits.repeatable:
        log.warning(f"task '{task.name}' has randomness that no seed sets, so its scores will not repeat")
