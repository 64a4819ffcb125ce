"""Show what a checkpoint holds, and verify its digest. This imports neither torch nor any module that the file names.

Given a run folder, it also checks the best file against evaluations.jsonl. Given two checkpoints, it compares them.
Given a dataset, it shows what `demonstrations` would read from it.
"""

import textwrap
from pathlib import Path
from typing import Any

import msgspec

from mtsac import score_text
from mtsac.cli import common
from mtsac.datasets.readers import Dataset, find_datasets
from mtsac.errors import InputError, RunError
from mtsac.records.origin import describe_given
from mtsac.records.scores import Evaluation, find_better
from mtsac.settings import privacy
from mtsac.settings.keys import flatten
from mtsac.store.checkpoint import Checkpoint, read_checkpoint
from mtsac.store.logs import read_rows
from mtsac.store.run_folder import RECORD, RunFolder
from mtsac.table import Table


def main() -> None:
    parser = common.parser("mtsac inspect", __doc__)
    parser.add_argument("path", type=Path, metavar="FILE_OR_RUN_DIR")
    parser.add_argument(
        "other", type=Path, nargs="?", metavar="OTHER", help="a second checkpoint or run, to compare with"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    arguments = parser.parse_args()

    if not (arguments.path / RECORD).exists() and (datasets := find_datasets(arguments.path)):
        _show_datasets(datasets, arguments.json)
        return
    findings = _findings(arguments.path)
    if not arguments.json:
        for finding in findings:  # first, since a run that is not learning may have no checkpoint yet
            common.print_result(f"finding  {finding}")
    checkpoint, log_verdict = _read(arguments.path)
    facts: dict[str, Any]
    if arguments.other:
        other, _ = _read(arguments.other)
        differences = _find_differences(checkpoint, other)
        facts = {"a": _as_json(checkpoint), "b": _as_json(other), "differences": differences}
        text = _describe_pair(checkpoint, other, differences)
    else:
        facts = _as_json(checkpoint) | {"log": log_verdict, "findings": findings}
        text = _describe(checkpoint, log_verdict)
    if arguments.json:
        common.print_json(facts)
    else:
        common.print_result(text)


def _findings(path: Path) -> list[str]:
    """Return the likely causes that a run has named so far for tasks that it does not learn."""
    rows = read_rows(RunFolder(path).metrics) if path.is_dir() else []
    tasks = rows[-1].get("tasks", {}) if rows else {}
    return [f"task '{name}': {text}" for name, task in tasks.items() for text in task.get("findings", ())]


def _show_datasets(datasets: list[Dataset], as_json: bool) -> None:
    from mtsac.datasets import overview

    facts = list(map(overview.overview, datasets))
    if as_json:
        common.print_json({"datasets": facts})
    else:
        common.print_result("\n\n".join(map(overview.describe, facts)))


def _read(path: Path) -> tuple[Checkpoint, str | None]:
    """Read a checkpoint, without any secret in its config. For a run folder, also say whether the log agrees."""
    checkpoint, log_verdict = _read_run(path) if path.is_dir() else (read_checkpoint(path), None)
    return msgspec.structs.replace(checkpoint, config=privacy.shareable(checkpoint.config)), log_verdict


def _read_run(path: Path) -> tuple[Checkpoint, str]:
    """Read a run's best checkpoint, and check its score against evaluations.jsonl."""
    folder = RunFolder(path)
    record = folder.record()
    logged = folder.read_evaluations()  # before the checkpoint, because a live run writes them in the opposite order
    if not logged and not (folder.best.exists() or folder.final.exists()):
        raise InputError(f"{path} has no checkpoint" + (" yet." if record else ", and is not a run folder."))
    checkpoint = read_checkpoint(folder.best if logged else path)
    best = checkpoint.evaluation
    if best is None:
        return checkpoint, "nothing was scored"
    if better := find_better(best, logged, checkpoint.plan):
        raise RunError(
            f"{folder.best} holds version {best.version}, but {folder.evaluations} ranks {better.version} higher."
        )
    same_stage = [score for score in logged if score.stage == best.stage]
    if [_results_of(score) for score in same_stage if score.version == best.version] == [_results_of(best)]:
        return checkpoint, f"agrees: this is the best of its {len(logged)} rows"
    if record and not record.finished and all(score.version < best.version for score in same_stage):
        return checkpoint, "does not have this newest score yet"
    raise RunError(f"{folder.best} and {folder.evaluations} disagree on the score of version {best.version}.")


def _results_of(score: Evaluation) -> object:
    """Return what the log and the checkpoint must agree on: which weights were scored, when, and what they earned."""
    tasks = {name: (task.success, task.mean_return, task.episodes, task.void) for name, task in score.all_tasks.items()}
    return score.digest, score.env_steps, score.seconds, score.success, score.mean_return, score.normalised, tasks


def _as_json(checkpoint: Checkpoint) -> dict[str, Any]:
    snapshot = checkpoint.snapshot
    unscored: dict[str, Any] = {"success": None, "return": None, "tasks": {}}
    return {
        **{key: getattr(snapshot, key) for key in ("version", "digest", "env_steps", "seconds")},
        **(msgspec.to_builtins(checkpoint.evaluation) or unscored),
        "protocol": checkpoint.config.protocol,
        "scored": checkpoint.evaluation is not None,
        "plan": checkpoint.plan,
        "checks": checkpoint.checks,
        "policy": privacy.withhold(snapshot.spec),
        "tensors": {name: array.shape for name, array in sorted(snapshot.tensors.items())},
        "config": checkpoint.config,
        "packages": checkpoint.packages,
        "code": checkpoint.origin.code,
        "given": checkpoint.origin.given,
        "code_changes": _code_changes(checkpoint),
    }


def _describe(checkpoint: Checkpoint, log_verdict: str | None) -> str:
    snapshot = checkpoint.snapshot
    lines = [
        f"version  {snapshot.version}, published at {snapshot.env_steps:,} steps and {snapshot.seconds:.0f} s",
        f"digest   {snapshot.digest} (recomputed, matches)",
    ]
    if log_verdict:
        lines.append(f"log      {log_verdict}")
    lines += [f"code     {module} {digest}" for module, digest in checkpoint.origin.code.items()]
    lines += [f"caution  this is not what earned the score: {change}" for change in _code_changes(checkpoint)]
    lines.append(f"plan     {score_text.describe_plan(checkpoint.plan)}")
    if checkpoint.evaluation:
        lines += [
            score_text.score_lines(checkpoint),
            "",
            "the selected score, task by task",
            score_text.task_table(checkpoint.evaluation),
        ]
    else:
        lines += filter(None, ["score    none: this version is unscored", score_text.score_lines(checkpoint)])

    weights = sum(array.size for array in snapshot.tensors.values())
    lines += ["", f"network  {snapshot.spec.network.family}, {weights:,} numbers"]
    lines += [f"  {name} {list(array.shape)}" for name, array in sorted(snapshot.tensors.items())]
    lines += ["", "config", *_config_lines(checkpoint)]
    lines += ["", "packages " + ", ".join(f"{name} {version}" for name, version in checkpoint.packages.items())]
    return "\n".join(lines)


def _config_lines(checkpoint: Checkpoint) -> list[str]:
    """Write the settings as KEY=VALUE, in one paragraph for each section."""
    sections: dict[str, list[str]] = {}
    for key, value in flatten(checkpoint.config).items():
        sections.setdefault(key.rpartition(".")[0], []).append(f"{key}={_setting_text(key, value)}")
    wrapper = textwrap.TextWrapper(110, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
    return [line for settings in sections.values() for line in wrapper.wrap(" ".join(settings))]


def _code_changes(checkpoint: Checkpoint) -> list[str]:
    return checkpoint.origin.code_differences(checkpoint.origin.here())


def _find_differences(a: Checkpoint, b: Checkpoint) -> dict[str, list[Any]]:
    """Return both values of each setting, package, module or help in which the checkpoints differ."""
    first, second = _comparable_facts(a), _comparable_facts(b)
    return {key: [first.get(key), second.get(key)] for key in first | second if first.get(key) != second.get(key)}


def _comparable_facts(checkpoint: Checkpoint) -> dict[str, Any]:
    return (
        flatten(checkpoint.config)
        | {f"packages.{name}": version for name, version in checkpoint.packages.items()}
        | {f"code.{name}": digest for name, digest in checkpoint.origin.code.items()}
        | {"given": describe_given(checkpoint.origin.given)}
    )


def _describe_pair(a: Checkpoint, b: Checkpoint, differences: dict[str, list[Any]]) -> str:
    lines = [_compare_scores(a, b).as_text()]
    if a.plan != b.plan:
        lines.append("\nThe plans differ, so these scores are not directly comparable.")
    if a.config.protocol != b.config.protocol:
        lines.append(f"\nA is under the {a.config.protocol} protocol, and B under the {b.config.protocol} one.")
    lines.append("")
    lines += [
        f"{key}: {_setting_text(key, old)} -> {_setting_text(key, new)}" for key, (old, new) in differences.items()
    ]
    if not differences:
        lines.append("The configs are the same.")
    return "\n".join(lines)


def _compare_scores(a: Checkpoint, b: Checkpoint) -> Table:
    """Tabulate both checkpoints' success rates task by task, or their returns if neither has a success flag."""
    by_success = any(side.evaluation and side.evaluation.success is not None for side in (a, b))
    figure, number_format = ("success", ".1%") if by_success else ("mean_return", ".2f")
    scores_a, scores_b = (
        {**side.evaluation.all_tasks, "(mean)": side.evaluation} if side.evaluation else {} for side in (a, b)
    )
    rows = [
        ["version", str(a.snapshot.version), str(b.snapshot.version), ""],
        ["digest", a.snapshot.digest[:12], b.snapshot.digest[:12], ""],
    ]
    for name in [*dict.fromkeys(a.config.task_names + b.config.task_names), "(mean)"]:
        value_a = getattr(scores_a.get(name), figure, None)
        value_b = getattr(scores_b.get(name), figure, None)
        cells = ["-" if value is None else format(value, number_format) for value in (value_a, value_b)]
        change = "" if value_a is None or value_b is None else format(value_b - value_a, f"+{number_format}")
        rows.append([name, *cells, change])
    return Table.of_text(["", "A", "B", "B - A"], rows)


def _setting_text(key: str, value: Any) -> str:
    if key == "tasks":
        return ",".join(task["name"] for task in value)
    return msgspec.json.encode(value).decode().strip('"')
