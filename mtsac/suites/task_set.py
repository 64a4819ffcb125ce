"""A run's tasks, each with its suite."""

from collections.abc import Mapping
from typing import Any

from mtsac.core import keys, parts
from mtsac.core.origin import Origin
from mtsac.core.scores import Plan
from mtsac.core.settings import Config
from mtsac.suites.suite import Suite


def suite_class(name: str) -> type[Suite]:
    kind: type[Suite] = parts.resolve("suite", name, Suite)
    return kind


def recipe_for(given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of the tasks' suite, where they all share one."""
    first, *others = {task.suite for task in given["tasks"]}
    if others:
        return {}
    with parts.blamed(f"the defaults of the suite '{first}' cannot be used"):
        return {key: keys.convert(key, value) for key, value in suite_class(first).defaults(given).items()}


class TaskSet:
    def __init__(self, config: Config) -> None:
        self.config = config
        by_name = {}
        for name in dict.fromkeys(task.suite for task in config.tasks):
            with parts.blamed(f"cannot make the suite '{name}'", "A suite needs no __init__."):
                by_name[name] = suite_class(name)(config)
        self.suites = list(by_name.values())
        self.suite_of = [by_name[task.suite] for task in config.tasks]

    def recipe(self) -> dict[str, Any]:
        return recipe_for(keys.flatten(self.config) | {"tasks": self.config.tasks})

    def selection_plan(self) -> Plan:
        scoring, fixed = self.config.eval, any(suite.fixed_goal for suite in self.suites)
        return Plan(scoring.episodes, self.config.start_seed, scoring.max_steps, scoring.stop_at_success, fixed)

    def suite_plans(self) -> dict[str, Plan]:
        """Tasks of several suites are nobody's benchmark, and have none."""
        return self.suites[0].final_plans() if len(self.suites) == 1 else {}

    def final_plans(self) -> dict[str, Plan]:
        return self.suite_plans() if self.config.eval.final_scores else {}

    def origin(self) -> Origin:
        pairs = zip(self.suite_of, self.config.tasks, strict=True)
        packages = {package for suite, task in pairs for package in suite.packages_of(task)}
        return Origin.of(["mtsac", *sorted(packages)], parts.own_modules(self.config))
