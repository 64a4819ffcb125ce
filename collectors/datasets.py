"""A policy's episodes as Minari datasets."""

import argparse
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium.spaces import Box, flatten_space
from minari.data_collector import EpisodeBuffer
from msgspec.structs import replace

from collectors.episodes import play
from collectors.transfer import Lineup, checked_seed, line_up
from mtsac import cli
from mtsac.core import parts
from mtsac.core.scores import Plan
from mtsac.errors import InputError, RunError
from mtsac.policy.policy import Policy
from mtsac.policy_files import policy_of
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.files import explained, file_name
from mtsac.suites.env import Env, Step
from mtsac.suites.pool import EnvPool
from mtsac.suites.probe import Traits

log = logging.getLogger(__name__)


def record_datasets(arguments: argparse.Namespace) -> None:
    checkpoint, out = read_checkpoint(arguments.checkpoint), arguments.out.absolute()
    lineup = line_up(checkpoint, arguments.checkpoint, arguments.task, arguments.trust_imports)
    plan = replace(checkpoint.plan, seed=checked_seed(arguments.seed, checkpoint.plan.seed), stop_at_success=False)
    ids = {task: f"{file_name(lineup.name(task), dots=False).ljust(2, '_')}/mtsac-v0" for task in lineup.played}
    if taken := [name for name in ids.values() if (out / name).exists()]:
        raise InputError(f"{out / taken[0]} exists. Remove it, or choose another --out.")
    cli.end_tidily_on_signals()
    policy = policy_of(checkpoint.snapshot, arguments.checkpoint, arguments.trust_imports)
    traits = lineup.checked_traits(policy.spec)
    with closing(EnvPool(lineup.config)) as pool:
        for task, dataset_id in ids.items():
            facts = {"task": lineup.name(task), "policy_digest": policy.digest, "policy_version": policy.version}
            facts |= {"action_noise": arguments.noise, "start_seed": plan.seed}
            episodes = _episodes(pool, lineup, policy, plan, task, traits[task], arguments)
            steps = _write(out, dataset_id, episodes, traits[task], facts)
            cli.print_result(f"wrote {steps:,} steps to {out / dataset_id}")


class _Recorder:
    """An environment that keeps what passes through it."""

    def __init__(self, env: Env) -> None:
        self._env, self.reports_success, self.steps_per_frame = env, env.reports_success, env.steps_per_frame
        self.render, self.close = env.render, env.close

    def reset(self, seed: int, goal: int, seed_bits: int = 31) -> Any:
        self.observations, self.actions, self.steps = [np.array(self._env.reset(seed, goal, seed_bits))], [], []  # type: list[Any], list[Any], list[Step]
        return self.observations[0].copy()

    def step(self, action: Any, repeat: int = 1) -> Step:
        self.actions.append(action)
        self.steps.append(self._env.step(action))
        self.observations.append(np.array(self.steps[-1].observation))
        return self.steps[-1]

    def episode(self) -> EpisodeBuffer:
        truncations = [step.truncated for step in self.steps]
        truncations[-1] = truncations[-1] or not self.steps[-1].terminated
        reported = any(step.success is not None for step in self.steps)
        return EpisodeBuffer(
            observations=np.array(self.observations),
            actions=np.array(self.actions),
            rewards=[step.reward for step in self.steps],
            terminations=[step.terminated for step in self.steps],
            truncations=truncations,
            infos={"success": np.array([False] + [bool(step.success) for step in self.steps])} if reported else {},
        )


def _episodes(
    pool: EnvPool, lineup: Lineup, policy: Policy, plan: Plan, task: int, traits: Traits, arguments: argparse.Namespace
) -> Iterator[EpisodeBuffer]:
    name, rng = lineup.name(task), np.random.default_rng([plan.seed, task])
    with parts.blamed(f"task '{name}' failed", kind=RunError):
        recorder = _Recorder(pool.take(task))
        for episode in range(arguments.episodes):
            act = _noisy(policy.episode(lineup.played[task]), traits, arguments.noise, rng)
            goal = 0 if plan.fixed_goal and pool.suite_of[task].fixed_goal else episode
            if play(recorder, act, plan, task, goal, lambda: None).void:
                log.warning(f"episode {episode} of task '{name}' is void, and is left out")
            else:
                yield recorder.episode()


def _noisy(act: Callable[[Any], Any], traits: Traits, sigma: float, rng: np.random.Generator) -> Callable[[Any], Any]:
    if not sigma:
        return act
    if not isinstance(space := traits.actions, Box):
        raise InputError("--noise is for Box actions, and this policy's are Discrete.")
    radius = np.where(space.high - space.low < 1e15, (space.high - space.low) / 2, 1.0)
    return lambda seen: (
        (act(seen) + sigma * radius * rng.normal(size=space.shape)).clip(space.low, space.high).astype(space.dtype)
    )


def _write(out: Path, dataset_id: str, episodes: Iterator[EpisodeBuffer], traits: Traits, facts: dict[str, Any]) -> int:
    """An episode at a time, in a folder of its own until it is whole."""
    with explained(out), warnings.catch_warnings(action="ignore"):  # of the authors and links that it would like
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as partial:
            os.environ["MINARI_DATASETS_PATH"] = partial
            observations = (
                traits.observations if isinstance(traits.observations, Box) else flatten_space(traits.observations)
            )
            spaces = {"observation_space": observations, "action_space": traits.actions}
            dataset = minari.create_dataset_from_buffers(
                dataset_id, [], algorithm_name="mtsac", jpeg_encoding=False, **spaces
            )
            dataset.storage.update_metadata(facts)
            for episode in episodes:
                dataset.storage.update_episodes([episode])
            steps = int(dataset.storage.total_steps)
            namespace = dataset_id.partition("/")[0]
            (out / namespace).mkdir(exist_ok=True)
            for path in Path(partial, namespace).iterdir():
                path.replace(out / namespace / path.name)
    return steps
