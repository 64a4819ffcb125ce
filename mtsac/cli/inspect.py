"""Show what a checkpoint holds, and verify its digest. Imports neither torch nor anything that the file names.

Given a run folder, it also checks the best file against evaluations.jsonl. Given two, it shows how they differ.
Given a dataset, it shows what `demonstrations` would read from it.
"""

import textwrap
from pathlib import Path
from typing import Any

import msgspec

from mtsac import tables
from mtsac.cli import common
from mtsac.datasets.readers import Dataset, find_datasets
from mtsac.errors import InputError, RunError
from mtsac.records.origin import describe_given
from mtsac.records.scores import outranked
from mtsac.settings import privacy
from mtsac.settings.keys import flatten
from mtsac.store.checkpoint import Checkpoint, read_checkpoint
from mtsac.store.run_folder import RECORD, RunFolder


def main() -> None:
    parser = common.parser("mtsac.inspect_checkpoint", __doc__)
    parser.add_argument("path", type=Path, metavar="FILE_OR_RUN_DIR")
    parser.add_argument("other", type=Path, nargs="?", metavar="OTHER", help="a second one, to compare with")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    arguments = parser.parse_args()

    if not (arguments.path / RECORD).exists() and (datasets := find_datasets(arguments.path)):
        _show_datasets(datasets, arguments.json)
        return
    checkpoint, audit = _shown(arguments.path)
    if arguments.other:
        other, _ = _shown(arguments.other)
        changes = differences(checkpoint, other)
        facts: dict[str, Any] = {"a": as_json(checkpoint), "b": as_json(other), "differences": changes}
        text = describe_pair(checkpoint, other, changes)
    else:
        facts, text = as_json(checkpoint) | {"log": audit}, describe(checkpoint, audit)
    if arguments.json:
        common.print_json(facts)
    else:
        common.print_result(text)


def _show_datasets(datasets: list[Dataset], as_json: bool) -> None:
    from mtsac.datasets import overview

    facts = list(map(overview.overview, datasets))
    if as_json:
        common.print_json({"datasets": facts})
    else:
        common.print_result("\n\n".join(map(overview.describe, facts)))


def _shown(path: Path) -> tuple[Checkpoint, str | None]:
    """Files of earlier formats withhold nothing."""
    checkpoint, audit = _read(path)
    return msgspec.structs.replace(checkpoint, config=privacy.shareable(checkpoint.config)), audit


def _read(path: Path) -> tuple[Checkpoint, str | None]:
    if not path.is_dir():
        return read_checkpoint(path), None
    folder = RunFolder(path)
    record, rows = folder.record(), folder.read_evaluations()  # before the file, which a live run writes first
    if not rows and not (folder.best.exists() or folder.final.exists()):
        raise InputError(f"{path} has no checkpoint" + (" yet." if record else ", and is not a run folder."))
    checkpoint = read_checkpoint(folder.best if rows else path)
    best = checkpoint.evaluation
    if best is None:
        return checkpoint, "nothing was scored"
    if leader := outranked(best, rows, checkpoint.plan):
        raise RunError(
            f"{folder.best} holds version {best.version}, but {folder.evaluations} ranks {leader.version} higher."
        )
    if [row for row in rows if (row.version, row.stage) == (best.version, best.stage)] == [best]:
        return checkpoint, f"agrees: this is the best of its {len(rows)} rows"
    if record and not record.finished and all(row.version < best.version or row.stage != best.stage for row in rows):
        return checkpoint, "does not have this newest score yet"
    raise RunError(f"{folder.best} and {folder.evaluations} disagree on the score of version {best.version}.")


def as_json(checkpoint: Checkpoint) -> dict[str, Any]:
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


def describe(checkpoint: Checkpoint, audit: str | None) -> str:
    snapshot, evaluation = checkpoint.snapshot, checkpoint.evaluation
    weights = sum(array.size for array in snapshot.tensors.values())
    lines = [
        f"version  {snapshot.version}, published at {snapshot.env_steps:,} steps and {snapshot.seconds:.0f} s",
        f"digest   {snapshot.digest} (recomputed, matches)",
        *([f"log      {audit}"] if audit else []),
        *(f"code     {module} {digest}" for module, digest in checkpoint.origin.code.items()),
        *(f"caution  this is not what earned the score: {change}" for change in _code_changes(checkpoint)),
        f"plan     {tables.describe_plan(checkpoint.plan)}",
        tables.score_lines(checkpoint) if evaluation else "score    none: this version is unscored",
        *(["", tables.task_table(evaluation)] if evaluation else []),
        f"\nnetwork  {snapshot.spec.network.family}, {weights:,} numbers",
        *(f"  {name} {list(array.shape)}" for name, array in sorted(snapshot.tensors.items())),
        "\nconfig",
    ]
    sections: dict[str, list[str]] = {}
    for key, value in flatten(checkpoint.config).items():
        sections.setdefault(key.rpartition(".")[0], []).append(f"{key}={_text(key, value)}")
    for settings in sections.values():
        lines += textwrap.wrap(
            " ".join(settings), 110, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
        )
    return "\n".join(
        [*lines, "\npackages " + ", ".join(f"{name} {version}" for name, version in checkpoint.packages.items())]
    )


def _code_changes(checkpoint: Checkpoint) -> list[str]:
    return checkpoint.origin.code_differences(checkpoint.origin.here())


def differences(a: Checkpoint, b: Checkpoint) -> dict[str, list[Any]]:
    first, second = (
        flatten(one.config)
        | {f"packages.{name}": version for name, version in one.packages.items()}
        | {f"code.{name}": digest for name, digest in one.origin.code.items()}
        | {"given": describe_given(one.origin.given)}
        for one in (a, b)
    )
    return {key: [first.get(key), second.get(key)] for key in first | second if first.get(key) != second.get(key)}


def describe_pair(a: Checkpoint, b: Checkpoint, changes: dict[str, list[Any]]) -> str:
    rows = [["", "A", "B", "B - A"], ["version", str(a.snapshot.version), str(b.snapshot.version), ""]]
    rows.append(["digest", a.snapshot.digest[:12], b.snapshot.digest[:12], ""])
    scores = [{**one.evaluation.all_tasks, "(mean)": one.evaluation} if one.evaluation else {} for one in (a, b)]
    by_success = any(one.evaluation and one.evaluation.success is not None for one in (a, b))
    form = ".1%" if by_success else ".2f"
    for name in [*dict.fromkeys(a.config.task_names + b.config.task_names), "(mean)"]:
        x, y = (getattr(side.get(name), "success" if by_success else "mean_return", None) for side in scores)
        cells = ["-" if value is None else format(value, form) for value in (x, y)]
        rows.append([name, *cells, "" if x is None or y is None else format(y - x, f"+{form}")])
    settings = [f"{key}: {_text(key, old)} -> {_text(key, new)}" for key, (old, new) in changes.items()]
    caution = ["\nThe plans differ, so these scores are not directly comparable."] * (a.plan != b.plan)
    if a.config.protocol != b.config.protocol:
        caution.append(f"\nA is under the {a.config.protocol} protocol, and B under the {b.config.protocol} one.")
    return "\n".join([tables.table(rows), *caution, "", *(settings or ["The configs are the same."])])


def _text(key: str, value: Any) -> str:
    return (
        ",".join(task["name"] for task in value) if key == "tasks" else msgspec.json.encode(value).decode().strip('"')
    )
