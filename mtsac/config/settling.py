"""Makes a config's tasks, and then resolves its defaults for good."""

import logging
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from mtsac.config.idle import idle_settings_for_tasks
from mtsac.config.loading import ConfigSource, load_config, resolve
from mtsac.core import keys
from mtsac.core.goal_rule import GoalRule
from mtsac.core.settings import FOLLOW_THE_TASKS, Config
from mtsac.core.spaces import Spaces
from mtsac.errors import InputError, suggest
from mtsac.suites.checks import completed, goal_rule, undisturbed
from mtsac.suites.env import Environment
from mtsac.suites.probe import Traits
from mtsac.suites.spaces import shared_spaces
from mtsac.suites.task_set import TaskSet

log = logging.getLogger(__name__)


class Settled(NamedTuple):
    config: Config
    spaces: Spaces
    goal_rules: dict[int, GoalRule]  # of the tasks that have goals, if the run wants hindsight
    traits: dict[str, Traits]

    @property
    def signatures(self) -> dict[str, list[float]]:
        """By which a later start can tell that a task has changed."""
        return {name: list(one.signature) for name, one in self.traits.items() if one.signature and one.repeatable}


def settle(asked: Config, begun: Collection[str] = (), inline: bool = False) -> Settled:
    """A run that has `begun`, with these tasks, has settled its defaults already, and those are only looked at."""
    given, suites = keys.given(asked), TaskSet(asked).suite_of
    with undisturbed():
        pairs = [
            (task, suite.traits(task)) if task.name in begun else completed(suite, task)
            for suite, task in zip(suites, asked.tasks, strict=True)
        ]
        tasks, traits = tuple(task for task, _ in pairs), {task.name: found for task, found in pairs}
        spaces = shared_spaces(tasks, traits, encodes=bool(asked.network.encoder))
        relabels = asked.off_policy and given.get("sac.hindsight") != 0 and not spaces.choices
        rules = {
            task: goal_rule(suites[task], *pair) for task, pair in enumerate(pairs) if relabels and pair[1].has_goals
        }
    if given.get("sac.hindsight") and not rules:
        raise InputError(
            "'sac.hindsight' needs a task with Gymnasium's goal interface: a Dict observation with achieved_goal and "
            "desired_goal, and compute_reward. None of these has it."
        )
    usable = {asked.task_names[task] for task, rule in rules.items() if not rule.refusal}
    known = {name: one._replace(has_goals=name in usable) for name, one in traits.items()}
    config = replace(asked, tasks=tasks) if begun else resolve(given | {"tasks": tasks}, known)
    if not begun and (idle := idle_settings_for_tasks(config, known, spaces)):
        raise InputError("'{}' {}".format(*idle.popitem()))
    before, after = keys.flatten(asked), keys.flatten(config)
    if changes := [
        f"'{key}' is {after[key]}" for key in after if key in FOLLOW_THE_TASKS and after[key] != before[key]
    ]:
        log.info(f"for these tasks, {', '.join(changes)}")
    return Settled(_one_at_a_time(replace(config, defaults={}), traits, inline), spaces, rules, traits)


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


def _one_at_a_time(config: Config, traits: dict[str, Traits], inline: bool) -> Config:
    if not (sharing := [name for name, one in traits.items() if one.shares_state]):
        return config
    if not config.off_policy and (len(sharing) > 1 or inline):
        raise InputError(
            f"the instances of task '{sharing[0]}' share state, and A3C pauses episodes while others run. "
            "Train one such task to a run, and not inline."
        )
    log.info(f"the instances of task '{sharing[0]}' in one process share state, so they run one at a time")
    return keys.amended(config, {"workers.chunk_episodes": 1, "workers.turn_steps": None})
