"""Scores a checkpoint from the file alone, and says whether that repeats its recorded score."""

import argparse
import dataclasses
import logging
from contextlib import closing
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from collectors import video
from collectors.chosen_tasks import ChosenTasks, checked_seed, choose_tasks, opened
from mtsac import score_text
from mtsac.cli import common
from mtsac.errors import RunError
from mtsac.extensions import plugins
from mtsac.machine import package_versions
from mtsac.records.scores import Evaluation, Plan, summarise
from mtsac.settings import keys, privacy
from mtsac.store.checkpoint import Checkpoint

if TYPE_CHECKING:
    from mtsac.acting.policy import Policy

log = logging.getLogger(__name__)


_ROUNDING = 1e-3  # the share by which a return may differ on another CPU


def score_checkpoint(arguments: argparse.Namespace) -> None:
    with opened(arguments.checkpoint, arguments.trust_imports, arguments.run_code) as checkpoint:
        _score(checkpoint, arguments)


def _score(checkpoint: Checkpoint, arguments: argparse.Namespace) -> None:
    chosen = choose_tasks(checkpoint, arguments.task or ())
    if arguments.stock:
        chosen = dataclasses.replace(chosen, config=keys.amended(chosen.config, {"metaworld.lean": False}))
    clips = arguments.video and arguments.video.absolute()  # a task may change the working folder
    common.end_tidily_on_signals()
    plan = _plan(checkpoint.plan, arguments)
    with common.reserved_stdout() as stdout:
        if clips:
            video.prepare(chosen.config, clips)
        from mtsac.policy_files import build_policy  # slow to load, so only once the file has been checked

        differences = checkpoint.origin.changes()
        for difference in differences:
            log.warning(f"this is not what earned the score: {difference}")
        policy = build_policy(checkpoint, arguments.checkpoint, arguments.trust_imports)
        chosen, _ = chosen.checked(policy.spec)
        if clips:
            video.record(chosen, policy, plan, clips, arguments.camera, arguments.size)
        log.info(f"scoring version {policy.version}: {score_text.describe_plan(plan)}")
        evaluation = evaluate(checkpoint, chosen, policy, plan)
        recorded = _recorded(checkpoint, plan) if chosen.as_recorded else None
        repeats = _repeats(evaluation, recorded) if recorded else None
        verdict = _verdict(checkpoint, recorded, evaluation, repeats, differences)
        if arguments.json:
            common.print_json(
                msgspec.to_builtins(evaluation) | {"plan": plan, "repeats_record": repeats, "changes": differences},
                stdout,
            )
        else:
            stamp = f", under the {evaluation.protocol} protocol" if chosen.config.protocol else ""
            stamp += f", seeing {seen}" if (seen := score_text.describe_observed_keys(chosen.config)) else ""
            stamp += "".join(f", given {given.describe()}" for given in checkpoint.origin.given)
            common.print_result(
                f"{score_text.task_table(evaluation)}\n{evaluation.headline()}{stamp}\n{verdict}", stdout
            )
    if (arguments.strict and not repeats) or (recorded and not _repeats(evaluation, recorded, _ROUNDING)):
        raise RunError(verdict)


def evaluate(checkpoint: Checkpoint, chosen: ChosenTasks, policy: "Policy", plan: Plan) -> Evaluation:
    """Play the whole plan in each chosen task."""
    from collectors.evaluator import play_all
    from mtsac.envs.pool import EnvPool

    outcomes, snapshot = {}, checkpoint.snapshot
    with closing(EnvPool(chosen.config)) as pool:
        for task, acted_as in chosen.played.items():
            name = chosen.name(task)
            with plugins.blamed(f"task '{name}' failed", kind=RunError):
                outcomes[name], faults = play_all(
                    pool, policy, plan, task, range(plan.episodes), lambda: None, acted_as
                )
            if faults and not any(outcome.steps for outcome in outcomes[name]):
                raise RunError(f"task '{name}' failed in every episode:\n{faults[-1].traceback}")
            if faults:
                log.warning(
                    f"task '{name}' failed in {score_text.counted(len(faults), 'episode')}:\n{faults[-1].traceback}"
                )
    ranges, protocol = chosen.config.return_ranges, chosen.config.protocol
    when = policy.version, policy.digest, snapshot.env_steps, snapshot.seconds
    return summarise(*when, outcomes, ranges, protocol, chosen.held_out)


def _plan(recorded: Plan, arguments: argparse.Namespace) -> Plan:
    return replace(
        recorded,
        episodes=arguments.episodes or recorded.episodes,
        seed=checked_seed(arguments.seed, recorded.seed),
        stop_at_success=recorded.stop_at_success and not arguments.full_episodes,
    )


def _repeats(evaluation: Evaluation, recorded: Evaluation, rounding: float = 0.0) -> bool:
    return all(task.same_as(recorded.all_tasks[name], rounding) for name, task in evaluation.all_tasks.items())


def _recorded(checkpoint: Checkpoint, plan: Plan) -> Evaluation | None:
    """Return the score that the file records for this plan, if any."""
    if plan == checkpoint.plan:
        return checkpoint.evaluation
    return next((check.evaluation for check in checkpoint.checks.values() if check.plan == plan), None)


def _verdict(
    checkpoint: Checkpoint,
    recorded: Evaluation | None,
    evaluation: Evaluation,
    repeats: bool | None,
    differences: list[str],
) -> str:
    if recorded is None:
        return "The file records no score for this plan on these tasks."
    if repeats:
        return "This repeats the recorded score exactly, task by task."
    if _repeats(evaluation, recorded, _ROUNDING):
        return "This repeats the recorded score but for rounding, as on another CPU."
    cause = "; ".join(differences) or _cause(checkpoint)
    return f"This differs from the recorded score, {recorded.headline()}. The likely cause: {cause}."


def _cause(checkpoint: Checkpoint) -> str:
    """Name the likeliest reason why a score has not repeated."""
    if place := next(privacy.marked(keys.flatten(checkpoint.config)["tasks"], "tasks"), None):
        return f"the file withholds '{place}', which --task can give"
    here = package_versions(*checkpoint.packages.keys() - {"python"})
    if changed := [
        f"{name} is {here[name]} now, and {then} then"
        for name, then in checkpoint.packages.items()
        if here[name] != then and name != "mtsac"
    ]:
        return "; ".join(changed)
    if plugins.own_modules(checkpoint.config) and not checkpoint.origin.code:
        return "your own code has changed. This file is too old to record its hash"
    return "randomness that the task's seed does not set, or another CPU, whose rounding can grow over an episode"
