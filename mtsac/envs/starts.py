"""Keeps evaluation away from the start states that the demonstrations hold.

A policy that is scored on a demonstrated start could succeed from memory. A start is recognised by its first
observation, so it does not matter what wrote the demonstrations, or in what format.
"""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from mtsac.envs.checks import undisturbed
from mtsac.envs.pool import EnvPool
from mtsac.envs.task_set import TaskSet
from mtsac.extensions import plugins
from mtsac.records.origin import Origin
from mtsac.records.scores import Plan
from mtsac.records.spec import PolicySpec
from mtsac.spaces.features import Floats

log = logging.getLogger(__name__)


def fingerprint(features: Floats) -> str:
    """Hash the features of a first observation. A feature that differs from zero only by rounding counts as zero."""
    return hashlib.blake2b(np.where(np.abs(features) < 1e-12, 0, features).tobytes(), digest_size=5).hexdigest()


def find_demonstrated_seeds(tasks: TaskSet, spec: PolicySpec, origin: Origin) -> tuple[int, ...]:
    """Return the evaluation seeds that the run must skip, because a demonstration has one of their starts.

    The result includes `origin.demonstrated_seeds`, which were found before.
    """
    seeds = list(origin.demonstrated_seeds)
    demonstrated_starts = {start for given in origin.given for start in (given.starts or "").split()}
    if not (demonstrated_starts and tasks.config.eval.episodes):
        return tuple(seeds)
    checked = set[Plan]()
    with undisturbed(), closing(EnvPool(tasks.config)) as pool:
        # Skipping a seed moves its plan to another seed, which then has to be checked too.
        while unchecked := _movable_plans(tasks, seeds) - checked:
            for plan in unchecked:
                checked.add(plan)
                if any(fingerprint(features) in demonstrated_starts for features in _first_features(pool, spec, plan)):
                    seeds.append(plan.seed)
    if "unseen" not in tasks.plans(seeds):
        log.info("the demonstrations hold starts of every seed that was tried, so this run has no unseen score")
    elif len(seeds) > len(origin.demonstrated_seeds):
        log.info("the demonstrations hold starts that this run would be scored on, so it takes others where it can")
    return tuple(sorted(set(seeds)))


def _movable_plans(tasks: TaskSet, skipped_seeds: list[int]) -> set[Plan]:
    plans = tasks.selection_plan(skipped_seeds), tasks.plans(skipped_seeds).get("unseen")
    return {plan for plan in plans if plan is not None}


def _first_features(pool: EnvPool, spec: PolicySpec, plan: Plan) -> Iterator[Floats]:
    """Yield the features of the first observation of each episode in the plan, for each simulated task."""
    for task in pool.config.simulated:
        entry = pool.config.tasks[task]
        with plugins.blamed(f"task '{entry.name}' failed"):
            if entry.vector:
                simulator = pool.simulator(task)
                to_features = spec.reader(task).read_starts
                for first in range(0, plan.episodes, simulator.num_envs):
                    yield from to_features(simulator.reset(plan.start(first).reset_seed))[: plan.episodes - first]
                continue
            for episode in range(plan.episodes):
                env = pool.take(task, new=bool(entry.keeps_state))
                features = spec.features(task)(env.reset(plan.start(episode, pool.suite_of[task].fixed_goal)))
                if entry.keeps_state:
                    pool.discard(env)
                else:
                    pool.give_back(task, env)
                yield features
