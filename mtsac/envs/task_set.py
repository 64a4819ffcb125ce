"""A run's tasks, each with its suite."""

import functools
import math
import re
from collections.abc import Collection

import gymnasium
from msgspec.structs import replace

from mtsac.envs.suite import Suite
from mtsac.extensions import plugins
from mtsac.extensions.hooks import check_hooks
from mtsac.records.origin import Origin
from mtsac.records.scores import SEED_STRIDE, TIEBREAK, Plan
from mtsac.settings.schema import Config, Task

_TIEBREAK_FACTOR = 3
_SEEDS_TO_TRY, _STRIDES_BETWEEN_TRIES = 8, 1000  # for a plan, where demonstrations hold its starts
_LIBRARIES_OF_FIXED_TASKS = frozenset(("gymnasium", "gymnasium_robotics", "envpool"))


def suite_class(name: str) -> type[Suite]:
    kind: type[Suite] = plugins.resolve("suite", name, Suite)
    return kind


class TaskSet:
    def __init__(self, config: Config) -> None:
        self.config = config
        by_name = {}
        for name in dict.fromkeys(task.served_by for task in config.tasks):
            with plugins.blamed(f"cannot make the suite '{name}'", "A suite needs no __init__."):
                by_name[name] = suite_class(name)(config)
            check_hooks(by_name[name], Suite, ("make", "defaults", "expert"), f"the suite '{name}'", needs_one=False)
        self.suites = list(by_name.values())
        self.suite_of = [by_name[task.served_by] for task in config.tasks]

    def selection_plan(self, demonstrated_seeds: Collection[int] = ()) -> Plan:
        """Make the plan that chooses the best version. A benchmark's is part of its official plan, and never moves."""
        scoring, fixed = self.config.eval, any(suite.fixed_goal for suite in self.suites)
        is_benchmark = any(suite.official_episodes for suite in self.suites)
        seed = None if is_benchmark else self._free_seed(0, demonstrated_seeds)
        seed = self.config.start_seed if seed is None else seed
        return Plan(scoring.episodes or 1, seed, scoring.max_steps, scoring.stop_at_success, fixed)

    def plans(self, demonstrated_seeds: Collection[int] = ()) -> dict[str, Plan]:
        """Make the further plans, by name. Tasks of several suites are nobody's benchmark, and have no official one."""
        selection, (first, *others) = replace(self.selection_plan(), fixed_goal=False), self.suites
        plans = {}
        if first.official_episodes and not others:
            plans["official"] = replace(selection, episodes=first.official_episodes, max_steps=first.official_steps())
        if (seed := self._free_seed(1, demonstrated_seeds)) is not None:
            plans["unseen"] = replace(plans.get("official", selection), seed=seed)
        episodes = _TIEBREAK_FACTOR * selection.episodes
        return plans | {TIEBREAK: replace(self.selection_plan(), episodes=episodes, seed=self._seed(2))}

    def final_plans(self, demonstrated_seeds: Collection[int] = ()) -> dict[str, Plan]:
        """Make the plans of the scores that the best and the last version get."""
        wanted = self.config.eval.final_scores and self.config.eval.episodes
        return {name: plan for name, plan in self.plans(demonstrated_seeds).items() if name != TIEBREAK and wanted}

    def changeable(self) -> list[int]:
        """List the tasks that may change during a run: all but the stock tasks of a few known libraries."""

        def may_change(task: Task) -> bool:
            modules = plugins.modules_of_task(task)
            if registered := gymnasium.registry.get(str(task.gym or task.kwargs.get("id"))):  # perhaps by a script
                modules.append(getattr(registered.entry_point, "__module__", None) or str(registered.entry_point))
            libraries = {re.split("[.:]", module)[0] for module in modules}
            return task.is_external or not libraries <= _LIBRARIES_OF_FIXED_TASKS

        return [index for index, task in enumerate(self.config.tasks) if may_change(task)]

    def _free_seed(self, strides: int, demonstrated_seeds: Collection[int]) -> int | None:
        seeds = (self._seed(strides + attempt * _STRIDES_BETWEEN_TRIES) for attempt in range(_SEEDS_TO_TRY))
        return next((seed for seed in seeds if seed not in demonstrated_seeds), None)

    def _seed(self, strides: int) -> int:
        # A seed draws `official_episodes` goals, where a suite has that, and further episodes use the next seeds.
        episodes = self.config.eval.episodes
        used = max(math.ceil(episodes / (suite.official_episodes or math.inf)) or 1 for suite in self.suites)
        return (self.config.start_seed + strides * used * SEED_STRIDE) % 2**32

    @functools.cached_property
    def origin(self) -> Origin:
        pairs = zip(self.suite_of, self.config.tasks, strict=True)
        packages = {package for suite, task in pairs for package in suite.packages_of(task)}
        return Origin.of(["mtsac", *sorted(packages)], plugins.own_modules(self.config))
