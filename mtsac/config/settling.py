"""Makes a config's tasks, and then resolves its defaults for good."""

import logging
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from mtsac.config.defaults import stated_settings
from mtsac.config.idle import idle_settings_for_tasks
from mtsac.config.loading import ConfigSource, load_config, resolve
from mtsac.config.recipe_checks import check_overrides
from mtsac.envs.checks import completed, goal_rule, undisturbed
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

ONE_AT_A_TIME = {"workers.chunk_episodes": 1, "workers.turn_steps": None}  # for tasks whose instances share state


class Settled(NamedTuple):
    config: Config
    spaces: Spaces
    goal_rules: dict[int, GoalRule]  # of the tasks that have goals, if the run wants hindsight
    traits: dict[str, TaskTraits]

    @property
    def signatures(self) -> dict[str, list[float]]:
        """By which a later start can tell that a task has changed."""
        return {name: list(one.signature) for name, one in self.traits.items() if one.signature and one.repeatable}


class TriedTasks(NamedTuple):
    """What a config's tasks turn out to be, once they are made."""

    tasks: tuple[Task, ...]
    spaces: Spaces
    goal_rules: dict[int, GoalRule]
    traits: dict[str, TaskTraits]

    @property
    def traits_for_defaults(self) -> dict[str, TaskTraits]:
        """Return the traits in which only goals that hindsight can use count as goals."""
        usable = {self.tasks[task].name for task, rule in self.goal_rules.items() if not rule.refusal}
        return {name: one._replace(has_goals=name in usable) for name, one in self.traits.items()}


def settle(asked: Config, begun: Collection[str] = (), inline: bool = False) -> Settled:
    """Make the tasks, and resolve the defaults. A run that has `begun`, with these tasks, keeps its settings."""
    return settle_tried(asked, try_tasks(asked, begun), bool(begun), inline)


def try_tasks(asked: Config, begun: Collection[str] = ()) -> TriedTasks:
    """Make each task, and try it for a few steps. The entries of those that have `begun` are complete already."""
    suites = TaskSet(asked).suite_of
    with undisturbed():
        pairs = [
            (task, suite.traits(task)) if task.name in begun else completed(suite, task)
            for suite, task in zip(suites, asked.tasks, strict=True)
        ]
        tasks, traits = tuple(task for task, _ in pairs), {task.name: found for task, found in pairs}
        spaces = shared_spaces(tasks, traits, encodes=bool(asked.network.encoder))
        # A new run tries the goals under `sac.hindsight: 0` too, so that this override changes no other default.
        tries = asked.off_policy and not spaces.choices and bool(asked.sac.hindsight or not begun)
        rules = {task: goal_rule(suites[task], *pair) for task, pair in enumerate(pairs) if tries and pair[1].has_goals}
    return TriedTasks(tasks, spaces, rules, traits)


def settle_tried(asked: Config, tried: TriedTasks, begun: bool = False, inline: bool = False) -> Settled:
    """Resolve the defaults for tasks that have been made, and check the settings against those tasks."""
    (tasks, spaces, rules, traits), known, stated = tried, tried.traits_for_defaults, stated_settings(asked)
    if stated.get("sac.hindsight") and not rules:
        raise InputError(
            "'sac.hindsight' needs a task with Gymnasium's goal interface: a Dict observation with achieved_goal and "
            "desired_goal, and compute_reward. None of these has it."
        )
    config = replace(asked, tasks=tasks) if begun else resolve(keys.given(asked) | {"tasks": tasks}, known)
    if not begun and (idle := idle_settings_for_tasks(config, known, spaces)):
        raise InputError("'{}' {}".format(*idle.popitem()))
    if not begun:
        check_overrides(config, stated, known)
    before, after = keys.flatten(asked), keys.flatten(config)
    if changes := [
        f"'{key}' is {after[key]}" for key in after if key in FOLLOW_THE_TASKS and after[key] != before[key]
    ]:
        log.info(f"for these tasks, {', '.join(changes)}")
    config = _one_at_a_time(replace(config, defaults={}), traits, inline)
    return Settled(config, spaces, {} if stated.get("sac.hindsight") == 0 else rules, traits)


def make_task(config: ConfigSource, name: str, render_mode: str | None = None) -> Environment:
    """One of a config's tasks as a Gymnasium environment, as the policy meets it."""
    loaded = load_config(config)
    if name not in loaded.task_names:
        raise InputError(f"this config has no task '{name}'.{suggest(name, loaded.task_names)}")
    task, suite = loaded.tasks[index := loaded.task_names.index(name)], TaskSet(loaded).suite_of[index]
    if task.unwrap is None and not task.is_external:
        with undisturbed():
            task, _ = completed(suite, task)
    return suite.build(task, **{"render_mode": render_mode} if render_mode else {})


def _one_at_a_time(config: Config, traits: dict[str, TaskTraits], inline: bool) -> Config:
    if not (sharing := [name for name, one in traits.items() if one.shares_state]):
        return config
    if not config.off_policy and (len(sharing) > 1 or inline):
        raise InputError(
            f"the instances of task '{sharing[0]}' share state, and A3C pauses episodes while others run. "
            "Train one such task to a run, and not inline."
        )
    log.info(f"the instances of task '{sharing[0]}' in one process share state, so they run one at a time")
    return keys.amended(config, ONE_AT_A_TIME)
