"""A run's tasks: the suite that serves each task, and the evaluation plans that cover them all."""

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

_TIEBREAK_FACTOR = 3  # a tie is broken on this many times the episodes of the selection plan

# Each plan takes its start states from its own block of seeds, so that no two plans share a start.
_SELECTION_BLOCK = 0
_UNSEEN_BLOCK = 1
_TIEBREAK_BLOCK = 2
# If demonstrations hold starts of a plan's block, the plan moves on to another block, a few times at most.
_BLOCKS_TO_TRY = 8
_BLOCKS_BETWEEN_TRIES = 1000

_LIBRARIES_OF_FIXED_TASKS = frozenset(("gymnasium", "gymnasium_robotics", "envpool"))


def suite_class(name: str) -> type[Suite]:
    """Return a built-in suite by its name, or a user's suite by its `module:Class`."""
    found: type[Suite] = plugins.resolve("suite", name, Suite)
    return found


class TaskSet:
    """The tasks of a config. `suites` has each suite once, and `suite_of[i]` is the suite of task i."""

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
        """Make the plan whose score chooses the best version.

        A benchmark's plan is a part of its official plan, so it keeps its seed even if demonstrations hold its starts.
        """
        is_benchmark = any(suite.official_episodes for suite in self.suites)
        seed = None if is_benchmark else self._free_seed(_SELECTION_BLOCK, demonstrated_seeds)
        if seed is None:
            seed = self.config.start_seed
        settings = self.config.eval
        fixed_goal = any(suite.fixed_goal for suite in self.suites)
        return Plan(settings.episodes or 1, seed, settings.max_steps, settings.stop_at_success, fixed_goal)

    def plans(self, demonstrated_seeds: Collection[int] = ()) -> dict[str, Plan]:
        """Make the other plans, by name: `official`, `unseen` and the tie-break.

        Only tasks that all come from one benchmark have an official plan. There is no unseen plan if the
        demonstrations hold starts of every seed that was tried.
        """
        selection = self.selection_plan()
        final = replace(selection, fixed_goal=False)
        plans = {}
        suite, *other_suites = self.suites
        if suite.official_episodes and not other_suites:
            final = replace(final, episodes=suite.official_episodes, max_steps=suite.official_steps())
            plans["official"] = final
        unseen_seed = self._free_seed(_UNSEEN_BLOCK, demonstrated_seeds)
        if unseen_seed is not None:
            plans["unseen"] = replace(final, seed=unseen_seed)
        tiebreak_episodes = _TIEBREAK_FACTOR * selection.episodes
        plans[TIEBREAK] = replace(selection, episodes=tiebreak_episodes, seed=self._first_seed(_TIEBREAK_BLOCK))
        return plans

    def final_plans(self, demonstrated_seeds: Collection[int] = ()) -> dict[str, Plan]:
        """Make the plans on which the best and the last version are scored when the run ends."""
        if not (self.config.eval.final_scores and self.config.is_scored):
            return {}
        return {name: plan for name, plan in self.plans(demonstrated_seeds).items() if name != TIEBREAK}

    def changeable(self) -> list[int]:
        """List the tasks that may change during a run: all but the stock tasks of a few known libraries."""

        def may_change(task: Task) -> bool:
            modules = plugins.modules_of_task(task)
            # The user's script may have registered the id, so that only the entry point names the task's module.
            if registered := gymnasium.registry.get(str(task.gym or task.kwargs.get("id"))):
                modules.append(getattr(registered.entry_point, "__module__", None) or str(registered.entry_point))
            libraries = {re.split("[.:]", module)[0] for module in modules}
            return task.is_external or not libraries <= _LIBRARIES_OF_FIXED_TASKS

        return [index for index, task in enumerate(self.config.tasks) if may_change(task)]

    def _free_seed(self, block: int, demonstrated_seeds: Collection[int]) -> int | None:
        """Return the first seed of this block, or of a later try, that is not demonstrated. Return None if all are."""
        seeds = (self._first_seed(block + attempt * _BLOCKS_BETWEEN_TRIES) for attempt in range(_BLOCKS_TO_TRY))
        return next((seed for seed in seeds if seed not in demonstrated_seeds), None)

    def _first_seed(self, block: int) -> int:
        # In a benchmark, one seed gives `official_episodes` goals. A longer plan goes on with the following seeds.
        episodes = self.config.eval.episodes
        seeds_per_block = 1
        for suite in self.suites:
            if suite.official_episodes:
                seeds_per_block = max(seeds_per_block, math.ceil(episodes / suite.official_episodes))
        return (self.config.start_seed + block * seeds_per_block * SEED_STRIDE) % 2**32

    @functools.cached_property
    def origin(self) -> Origin:
        """Return the versions of the packages, and the hashes of the user's modules, that these tasks depend on."""
        pairs = zip(self.suite_of, self.config.tasks, strict=True)
        packages = {package for suite, task in pairs for package in suite.packages_of(task)}
        return Origin.of(["mtsac", *sorted(packages)], plugins.own_modules(self.config))
