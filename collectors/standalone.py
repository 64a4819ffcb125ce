"""Scores a checkpoint with nothing but the file."""

import argparse
import logging
import traceback
from contextlib import closing
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from collectors import video
from mtsac import cli, tables
from mtsac.core.scores import Evaluation, Plan, summarise
from mtsac.errors import InputError, MtsacError, RunError
from mtsac.machine import package_versions
from mtsac.store.checkpoint import Checkpoint, read_checkpoint, require_trust

if TYPE_CHECKING:
    from mtsac.policy.policy import Policy

log = logging.getLogger(__name__)


def score_checkpoint(arguments: argparse.Namespace) -> None:
    checkpoint = read_checkpoint(arguments.checkpoint)
    task_modules = [task.gym.partition(":")[0] for task in checkpoint.config.tasks if task.gym and ":" in task.gym]
    require_trust(arguments.checkpoint, task_modules + checkpoint.snapshot.spec.imports, arguments.trust_imports)
    plan = _plan(checkpoint.plan, arguments)
    with cli.reserved_stdout() as stdout:
        if arguments.video:
            video.prepare(checkpoint.config, arguments.video)
        from mtsac.policy_files import policy_of  # loads torch, so only after the file has passed

        policy = policy_of(checkpoint.snapshot, arguments.checkpoint, arguments.trust_imports)
        if arguments.video:
            video.record(checkpoint.config, policy, plan, arguments.video)
        log.info(f"scoring version {policy.version}: {tables.describe_plan(plan)}")
        evaluation = evaluate(checkpoint, policy, plan, lean=not arguments.stock)
        recorded = _recorded(checkpoint, plan)
        repeats = recorded.tasks == evaluation.tasks if recorded else None
        if arguments.json:
            cli.print_json(msgspec.to_builtins(evaluation) | {"plan": plan, "repeats_record": repeats}, stdout)
        else:
            print(f"{tables.task_table(evaluation)}\n{_verdict(checkpoint, recorded, repeats)}", file=stdout)


def evaluate(checkpoint: Checkpoint, policy: "Policy", plan: Plan, lean: bool) -> Evaluation:
    from collectors.episodes import play_all
    from mtsac.suites.pool import Suite
    from mtsac.suites.spaces import shared_spaces

    config, snapshot = checkpoint.config, checkpoint.snapshot
    if shared_spaces(config.tasks) != policy.spec.spaces:
        raise InputError("the tasks' spaces are no longer those that the policy was trained on.")
    outcomes = {}
    with closing(Suite(config.tasks, replace(config.metaworld, lean=config.metaworld.lean and lean))) as suite:
        for task, name in enumerate(config.task_names):
            try:
                outcomes[name] = play_all(suite, policy, plan, task, range(plan.episodes), lambda: None)
            except MtsacError:
                raise
            except Exception:
                raise RunError(f"task '{name}' failed:\n{traceback.format_exc()}") from None
    return summarise(policy.version, policy.digest, snapshot.env_steps, snapshot.seconds, outcomes)


def _plan(recorded: Plan, arguments: argparse.Namespace) -> Plan:
    if arguments.seed is not None and not 0 <= arguments.seed < 2**32:
        raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {arguments.seed}.")
    return replace(
        recorded,
        episodes=arguments.episodes or recorded.episodes,
        seed=recorded.seed if arguments.seed is None else arguments.seed,
        stop_at_success=recorded.stop_at_success and not arguments.full_episodes,
    )


def _recorded(checkpoint: Checkpoint, plan: Plan) -> Evaluation | None:
    if plan == checkpoint.plan:
        return checkpoint.evaluation
    return next((check.evaluation for check in checkpoint.checks.values() if check.plan == plan), None)


def _verdict(checkpoint: Checkpoint, recorded: Evaluation | None, repeats: bool | None) -> str:
    if recorded is None:
        return "The file records no score for this plan."
    if repeats:
        return "This repeats the recorded score exactly, task by task."
    here = package_versions()
    changed = [
        f"{name} {version} then, {here.get(name)} now"
        for name, version in checkpoint.packages.items()
        if here.get(name) != version
    ]
    cause = (
        "; ".join(changed)
        or "another CPU rounds differently, and a task may have randomness that its seed does not set"
    )
    return f"This differs from the recorded score, {recorded.headline()} ({cause})."
