"""A run's tasks, each with its suite."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from mtsac.core import keys, parts
from mtsac.core.hooks import check_hooks
from mtsac.core.origin import Origin
from mtsac.core.scores import SEED_STRIDE, TIEBREAK, Plan
from mtsac.core.settings import Config, Task
from mtsac.suites.suite import Suite

_TIEBREAK_FACTOR = 3


def suite_class(name: str) -> type[Suite]:
    kind: type[Suite] = parts.resolve("suite", name, Suite)
    return kind


def recipe_for(given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of the tasks' suite, where they all share one."""
    first, *others = {task.served_by for task in given["tasks"]}
    if others:
        return {}
    with parts.blamed(f"the defaults of the suite '{first}' cannot be used"):
        return {key: keys.convert(key, value) for key, value in suite_class(first).defaults(given).items()}


def builds_on_general_recipe(tasks: Sequence[Task]) -> bool:
    first, *others = {task.served_by for task in tasks}
    return bool(others) or not suite_class(first).has_whole_recipe


class TaskSet:
    def __init__(self, config: Config) -> None:
        self.config = config
        by_name = {}
        for name in dict.fromkeys(task.served_by for task in config.tasks):
            with parts.blamed(f"cannot make the suite '{name}'", "A suite needs no __init__."):
                by_name[name] = suite_class(name)(config)
            check_hooks(by_name[name], Suite, ("make", "defaults", "expert"), f"the suite '{name}'", needs_one=False)
        self.suites = list(by_name.values())
        self.suite_of = [by_name[task.served_by] for task in config.tasks]

    def selection_plan(self) -> Plan:
        scoring, fixed = self.config.eval, any(suite.fixed_goal for suite in self.suites)
        return Plan(scoring.episodes or 1, self.config.start_seed, scoring.max_steps, scoring.stop_at_success, fixed)

    def plans(self) -> dict[str, Plan]:
        """The further ones, by name. Tasks of several suites are nobody's benchmark, and have no official one."""
        selection, (first, *others) = replace(self.selection_plan(), fixed_goal=False), self.suites
        official = None
        if first.official_episodes and not others:
            official = replace(selection, episodes=first.official_episodes, max_steps=first.official_steps())
        # A seed draws `official_episodes` goals, where a suite has that, and further episodes use the next seeds.
        used = max(math.ceil(selection.episodes / (suite.official_episodes or math.inf)) or 1 for suite in self.suites)
        seeds = [(selection.seed + count * used * SEED_STRIDE) % 2**32 for count in (1, 2)]
        tiebreak = replace(self.selection_plan(), episodes=_TIEBREAK_FACTOR * selection.episodes, seed=seeds[1])
        plans = {"official": official, "unseen": replace(official or selection, seed=seeds[0]), TIEBREAK: tiebreak}
        return {name: plan for name, plan in plans.items() if plan}

    def final_plans(self) -> dict[str, Plan]:
        """Of the scores that the best and the last version get."""
        wanted = self.config.eval.final_scores and self.config.eval.episodes
        return {name: plan for name, plan in self.plans().items() if name != TIEBREAK and wanted}

    @functools.cached_property
    def origin(self) -> Origin:
        pairs = zip(self.suite_of, self.config.tasks, strict=True)
        packages = {package for suite, task in pairs for package in suite.packages_of(task)}
        return Origin.of(["mtsac", *sorted(packages)], parts.own_modules(self.config))
