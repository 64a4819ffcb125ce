"""Settles a config: makes its tasks, and then computes the defaults that depend on them.

A config that has only been loaded holds provisional values for the keys in `FOLLOW_THE_TASKS`.
"""

import logging
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from mtsac.config.defaults import stated_settings
from mtsac.config.idle import idle_settings_for_tasks
from mtsac.config.loading import ConfigSource, load_config, resolve
from mtsac.config.recipe_checks import check_overrides
from mtsac.envs.checks import completed, goal_rule, probed_again, require_task_for_hindsight, undisturbed
from mtsac.envs.env import Environment
from mtsac.envs.probe import TaskTraits
from mtsac.envs.spaces import shared_spaces
from mtsac.envs.task_set import TaskSet
from mtsac.errors import InputError, suggest
from mtsac.records.goal_rule import GoalRule
from mtsac.settings import keys
from mtsac.settings.schema import FOLLOW_THE_TASKS, Config, Task
from mtsac.spaces.task_spaces import Spaces

log = logging.getLogger(__name__)

# If a task's environments share state, a collector must finish one episode before it starts the next.
ONE_AT_A_TIME = {"workers.chunk_episodes": 1}


class Settled(NamedTuple):
    """A config whose values are final, and what was found by making its tasks."""

    config: Config
    spaces: Spaces
    goal_rules: dict[int, GoalRule]  # by the index of each task that has goals. Empty if hindsight is turned off.
    traits: dict[str, TaskTraits]  # by task name

    @property
    def signatures(self) -> dict[str, list[float]]:
        """Return the numbers by which a resumed run can tell that a task has changed, by task name."""
        return {name: list(task.signature) for name, task in self.traits.items() if task.signature and task.repeatable}


class TriedTasks(NamedTuple):
    """What was found by making a config's tasks and stepping them a few times."""

    tasks: tuple[Task, ...]  # with the fields of `PROBED` filled in
    spaces: Spaces
    goal_rules: dict[int, GoalRule]
    traits: dict[str, TaskTraits]

    @property
    def traits_for_defaults(self) -> dict[str, TaskTraits]:
        """Return the traits, in which a task counts as having goals only if hindsight can use those goals."""
        usable = {self.tasks[index].name for index, rule in self.goal_rules.items() if not rule.refusal}
        return {name: task._replace(has_goals=name in usable) for name, task in self.traits.items()}


def settle(asked: Config, begun: Collection[str] = (), inline: bool = False) -> Settled:
    """Make the tasks, and compute the final defaults.

    `begun` names the tasks that a resumed run already had. Such a run keeps its settings.
    """
    return settle_tried(asked, try_tasks(asked, begun), bool(begun), inline)


def try_tasks(asked: Config, begun: Collection[str] = ()) -> TriedTasks:
    """Make each task, and step it a few times. The entries of the tasks in `begun` are already complete."""
    suites = TaskSet(asked).suite_of
    with undisturbed():
        found = [
            probed_again(suite, task) if task.name in begun else completed(suite, task)
            for suite, task in zip(suites, asked.tasks, strict=True)
        ]
        tasks = tuple(task for task, _ in found)
        traits = {task.name: task_traits for task, task_traits in found}
        spaces = shared_spaces(tasks, traits, encodes=bool(asked.network.encoder))
        # A new run tries the goals under `sac.hindsight: 0` too, so that this override changes no other default.
        tries_goals = asked.off_policy and bool(asked.sac.hindsight or not begun)
        goal_rules = {
            index: goal_rule(suites[index], task, task_traits)
            for index, (task, task_traits) in enumerate(found)
            if tries_goals and task_traits.has_goals
        }
    return TriedTasks(tasks, spaces, goal_rules, traits)


def settle_tried(asked: Config, tried: TriedTasks, begun: bool = False, inline: bool = False) -> Settled:
    """Compute the final defaults for tasks that have been made, and check the settings against those tasks."""
    stated = stated_settings(asked)
    if stated.get("sac.hindsight") and not begun:
        require_task_for_hindsight(asked.task_names, tried.goal_rules)
    config = replace(asked, tasks=tried.tasks) if begun else _resolve_new_run(asked, tried, stated)
    _log_changed_defaults(asked, config)
    config = _limit_to_one_episode(replace(config, defaults={}), inline)
    goal_rules = {} if stated.get("sac.hindsight") == 0 else tried.goal_rules
    return Settled(config, tried.spaces, goal_rules, tried.traits)


def make_task(config: ConfigSource, name: str, render_mode: str | None = None) -> Environment:
    """Make one of a config's tasks as a Gymnasium environment, with the wrappers that it has in a run."""
    loaded = load_config(config)
    if name not in loaded.task_names:
        raise InputError(f"this config has no task '{name}'.{suggest(name, loaded.task_names)}")
    index = loaded.task_names.index(name)
    task = loaded.tasks[index]
    suite = TaskSet(loaded).suite_of[index]
    if task.unwrap is None and not task.is_external:  # no run has filled in this entry
        with undisturbed():
            task, _ = completed(suite, task)
    return suite.build(task, **{"render_mode": render_mode} if render_mode else {})


def _resolve_new_run(asked: Config, tried: TriedTasks, stated: Collection[str]) -> Config:
    """Compute a new run's defaults from its tasks, and refuse the settings that would have no effect."""
    traits = tried.traits_for_defaults
    config = resolve(keys.given(asked) | {"tasks": tried.tasks}, traits)
    if idle := idle_settings_for_tasks(config, traits, tried.spaces):
        key, problem = idle.popitem()
        raise InputError(f"'{key}' {problem}")
    check_overrides(config, stated, traits)
    return config


def _log_changed_defaults(asked: Config, settled: Config) -> None:
    before, after = keys.flatten(asked), keys.flatten(settled)
    changes = [f"'{key}' is {after[key]}" for key in after if key in FOLLOW_THE_TASKS and after[key] != before[key]]
    if changes:
        log.info(f"for these tasks, {', '.join(changes)}")


def _limit_to_one_episode(config: Config, inline: bool) -> Config:
    """Make collectors run one episode at a time, if the environments of some task share state."""
    sharing = [task.name for task in config.tasks if task.shares_state]
    if not sharing:
        return config
    if not config.off_policy and (len(sharing) > 1 or inline):
        raise InputError(
            f"the instances of task '{sharing[0]}' share state, and A3C pauses episodes while others run. "
            "Train only one such task in a run, and do not use --inline."
        )
    log.info(f"the instances of task '{sharing[0]}' in one process share state, so they run one at a time")
    return keys.amended(config, ONE_AT_A_TIME)
