"""Finds out which of a run's evaluation plans have a start that a demonstration has too.

A start is recognised by its first observation, so it does not matter what wrote the demonstrations, or in what format.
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
    """Hash the features of a first observation. What is zero but for rounding counts as zero."""
    return hashlib.blake2b(np.where(np.abs(features) < 1e-12, 0, features).tobytes(), digest_size=5).hexdigest()


def find_demonstrated_seeds(tasks: TaskSet, spec: PolicySpec, origin: Origin) -> tuple[int, ...]:
    """Return `origin.demonstrated_seeds`, with the seed of each further plan that the run must pass over."""
    seeds, checked = list(origin.demonstrated_seeds), set[Plan]()
    demonstrated = {start for given in origin.given for start in (given.starts or "").split()}
    if not (demonstrated and tasks.config.eval.episodes):
        return tuple(seeds)
    with undisturbed(), closing(EnvPool(tasks.config)) as pool:
        while plans := {tasks.selection_plan(seeds), tasks.plans(seeds).get("unseen")} - checked - {None}:
            for plan in filter(None, plans):
                checked.add(plan)
                if any(fingerprint(features) in demonstrated for features in _first_features(pool, spec, plan)):
                    seeds.append(plan.seed)
    if "unseen" not in tasks.plans(seeds):
        log.info("the demonstrations hold starts of every seed that was tried, so this run has no unseen score")
    elif len(seeds) > len(origin.demonstrated_seeds):
        log.info("the demonstrations hold starts that this run would be scored on, so it takes others where it can")
    return tuple(sorted(set(seeds)))


def _first_features(pool: EnvPool, spec: PolicySpec, plan: Plan) -> Iterator[Floats]:
    for task in pool.config.simulated:
        entry, has_fixed_goals = pool.config.tasks[task], pool.suite_of[task].fixed_goal
        with plugins.blamed(f"task '{entry.name}' failed"):
            if entry.vector:
                simulator, observe = pool.simulator(task), spec.layout.rows(task)
                for first in range(0, plan.episodes, simulator.members):
                    yield from observe(simulator.reset(plan.start(first).reset_seed))[: plan.episodes - first]
                continue
            for episode in range(plan.episodes):
                env = pool.take(task, new=bool(entry.keeps_state))
                features = spec.features(task)(env.reset(plan.start(episode, has_fixed_goals)))
                pool.discard(env) if entry.keeps_state else pool.give_back(task, env)
                yield features
