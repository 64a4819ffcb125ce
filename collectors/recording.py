"""Records a policy's episodes as Minari datasets."""

import argparse
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.spaces import Box, flatten_space, unflatten
from gymnasium.vector.utils import concatenate, create_empty_array
from msgspec.structs import replace

from collectors.chosen_tasks import ChosenTasks, checked_seed, choose_tasks, opened
from mtsac.acting.policy import Policy
from mtsac.acting.rollout import RecordedEpisode, record_episode
from mtsac.cli import common
from mtsac.datasets.minari import Arrays, Header, arrays_of, dataset_id, write_dataset
from mtsac.envs.pool import EnvPool
from mtsac.envs.probe import TaskTraits
from mtsac.errors import InputError, RunError
from mtsac.extensions import plugins
from mtsac.policy_files import build_policy
from mtsac.records.scores import Plan
from mtsac.settings import keys, privacy
from mtsac.spaces.action_tree import ActionTree, mixed_tree
from mtsac.spaces.images import has_image_shape, is_image
from mtsac.spaces.structure import boxes_in
from mtsac.store.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def record_datasets(arguments: argparse.Namespace) -> None:
    """Carry out `mtsac record`: write a dataset for each chosen task."""
    with opened(arguments.checkpoint, arguments.trust_imports) as checkpoint:
        _record(checkpoint, arguments)


def _record(checkpoint: Checkpoint, arguments: argparse.Namespace) -> None:
    out = arguments.out.absolute()
    chosen = choose_tasks(checkpoint, arguments.task)
    plan = replace(checkpoint.plan, seed=checked_seed(arguments.seed, checkpoint.plan.seed), stop_at_success=False)
    ids = {task: dataset_id(chosen.name(task)) for task in chosen.played}
    if taken := [name for name in ids.values() if os.path.lexists(out / name)]:
        raise InputError(f"{out / taken[0]} exists. Remove it, or choose another --out.")
    common.end_tidily_on_signals()
    policy = build_policy(checkpoint, arguments.checkpoint, arguments.trust_imports)
    chosen, traits = chosen.checked(policy.spec)
    with closing(EnvPool(chosen.config)) as pool:
        for task, name in ids.items():
            space = traits[task].observations
            facts = {"task": chosen.name(task), "policy_digest": policy.digest, "policy_version": policy.version}
            facts |= {"action_noise": arguments.noise, "start_seed": plan.unscored_start(0).seed}
            facts["env_spec"] = _env_spec(chosen, task, flattens=_is_flattened(space)).to_json()
            stored_space = flatten_space(space) if _is_flattened(space) else space
            header = Header(chosen.name(task), stored_space, traits[task].actions, facts)
            steps = write_dataset(out, header, _episodes(pool, chosen, policy, plan, task, traits[task], arguments))
            common.print_result(f"wrote {steps:,} steps to {out / name}")


def _is_flattened(space: Space[Any]) -> bool:
    """Return whether a dataset holds these observations flattened. With images, they keep their keys and shapes."""
    return not isinstance(space, Box) and not any(
        is_image(box.shape, box.dtype) or has_image_shape(box.shape) for _, box in boxes_in(space)
    )


def _env_spec(chosen: ChosenTasks, task: int, flattens: bool) -> EnvSpec:
    """Return the spec from which Minari's `recover_environment` makes the task again."""
    settings = keys.flatten(privacy.shareable(chosen.config))
    config = {key: value for key, value in settings.items() if key.startswith(("tasks", "metaworld.", "policy."))}
    flatten = WrapperSpec("FlattenObservation", "gymnasium.wrappers:FlattenObservation", {})
    return EnvSpec(
        "mtsac/Task-v0",
        "mtsac:make_task",
        kwargs={"config": config, "name": chosen.name(task)},
        disable_env_checker=True,
        additional_wrappers=(flatten,) if flattens else (),
    )


def _as_arrays(recorded: RecordedEpisode, traits: TaskTraits) -> Arrays:
    """Lay an episode out as Minari does."""
    episode, space = recorded.episode, traits.observations
    if tree := mixed_tree(traits.actions):
        episode = episode.replace(actions=tree.unflatten(episode.actions))
    if not isinstance(space, Box) and not _is_flattened(space):
        by_step = [unflatten(space, observation) for observation in episode.observations]
        room: Any = create_empty_array(space, len(by_step))
        episode = episode.replace(observations=concatenate(space, by_step, room))
    infos = {} if episode.success is None else {"success": np.array(list(map(bool, recorded.success_flags)))}
    return arrays_of(episode, infos)


def _episodes(
    pool: EnvPool,
    chosen: ChosenTasks,
    policy: Policy,
    plan: Plan,
    task: int,
    traits: TaskTraits,
    arguments: argparse.Namespace,
) -> Iterator[Arrays]:
    """Play a task's episodes, and yield those that are not void."""
    name = chosen.name(task)
    rng = np.random.default_rng([plan.seed, task])
    with plugins.blamed(f"task '{name}' failed", kind=RunError):
        env = pool.take(task)
        for number in range(arguments.episodes):
            act = _noisy(policy, chosen.played[task], traits, arguments.noise, rng)
            recorded = record_episode(env, act, name, plan.unscored_start(number), plan.max_steps)
            if recorded is None or recorded.episode.expert.any():
                log.warning(f"episode {number} of task '{name}' is void, and is left out")
            else:
                yield _as_arrays(recorded, traits)


def _noisy(
    policy: Policy, task: str, traits: TaskTraits, sigma: float, rng: np.random.Generator
) -> Callable[[Any], Any]:
    """Return a function from observations to flat actions for one episode, with Gaussian noise on the continuous parts.

    `sigma` is the noise's standard deviation, as a share of half the action range.
    """
    act, tree = policy.episode(task), ActionTree.of(traits.actions)
    if sigma and tree.is_choice.all():
        raise InputError("--noise is for Box actions, and this policy's are Discrete.")
    radius = np.where(tree.high - tree.low < 1e15, (tree.high - tree.low) / 2, 1.0) * ~tree.is_choice
    executed = None

    def act_with_noise(observation: Any) -> Any:
        nonlocal executed
        action = act(observation, executed)
        if sigma and np.isfinite(flat := tree.flatten(action)).all():
            action = executed = tree.unflatten(
                (flat + sigma * radius * rng.normal(size=len(flat))).clip(tree.low, tree.high)
            )
        return tree.flatten(action) if tree.is_mixed else action

    return act_with_noise
