"""Reads run folders, live ones too."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from mtsac.errors import InputError
from mtsac.records.origin import Origin
from mtsac.records.scores import Evaluation
from mtsac.settings import privacy
from mtsac.settings.schema import Config
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.logs import Row, read_rows
from mtsac.store.run_folder import RECORD, RunFolder, find_run_folders

Scores = dict[str, Evaluation]  # "selected", "official" and "unseen", as far as a version has them


@dataclass(frozen=True)
class RunLog:
    name: str
    label: str | None
    config: Config
    finished: bool
    evaluations: list[Evaluation]
    metrics: list[Row]
    best: Scores
    last: Scores  # or those at `at_steps`
    at_steps: int | None
    origin: Origin
    failure: str | None
    signatures: dict[str, list[float]]

    @property
    def status(self) -> str:
        return "finished" if self.finished else "failed" if self.failure else "unfinished"


def read_runs(paths: Sequence[Path], at_steps: int | None = None, labels: Mapping[Path, str] = {}) -> list[RunLog]:
    """A folder that holds run folders stands for them."""
    folders: list[Path] = []
    for path in paths:
        if not (found := [folder.resolve() for folder in find_run_folders(path)]):
            raise InputError(f"{path} is not a run folder, and holds none: it has no {RECORD}.")
        folders += [folder for folder in found if folder not in folders]
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    runs = []
    for folder in folders:
        label = next((labels[above] for above in (folder, *folder.parents) if above in labels), None)
        runs.append(_read_run(RunFolder(folder), str(folder.relative_to(shared)), label, at_steps))
    return runs


def _read_run(folder: RunFolder, name: str, label: str | None, at_steps: int | None) -> RunLog:
    record = folder.record()
    assert record is not None
    first_scores: dict[int, Evaluation] = {}  # a version that is scored again, after its task has changed, has two
    for row in folder.read_evaluations():
        first_scores.setdefault(row.version, row)
    evaluations = list(first_scores.values())
    config = replace(privacy.shareable(record.config), defaults=record.as_asked.defaults)
    best = read_checkpoint(folder.best).scores if folder.best.exists() else {}
    last = read_checkpoint(folder.final).scores if record.finished and folder.final.exists() else {}
    if last and best and last["selected"] == best["selected"]:
        last = best | last  # format 1 has the further scores in the best file alone
    if at_steps is not None:
        # A version is published with the first chunk that passes its due step.
        there = [row for row in evaluations if at_steps <= row.env_steps < at_steps + config.eval.every_steps]
        last = {"selected": min(there, key=lambda row: row.env_steps)} if there else {}
    finished, metrics = record.finished is not None, read_rows(folder.metrics)
    return RunLog(
        name,
        label or config.log.label,
        config,
        finished,
        evaluations,
        metrics,
        best,
        last,
        at_steps,
        record.origin,
        record.failure,
        record.signatures,
    )
