"""Reads what a report needs from run folders. A run may still be training."""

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
from mtsac.store.logs import Row, read_rows
from mtsac.store.run_folder import RECORD, RunFolder, Scores, find_run_folders


@dataclass(frozen=True)
class RunLog:
    """One run, as a report sees it."""

    name: str  # the run's folder, relative to the folder that all reported runs share
    label: str | None  # the name of the run's method, from --label or `log.label`
    config: Config
    finished: bool
    evaluations: list[Evaluation]
    earlier_evaluations: list[Evaluation]  # from before tasks were added to the run
    metrics: list[Row]
    best: Scores
    last: Scores  # of the last version, or with `at_steps` of the version that was published at that step
    at_steps: int | None
    origin: Origin
    failure: str | None
    signatures: dict[str, list[float]]  # each task's first numbers from a fixed seed

    @property
    def status(self) -> str:
        """One of "finished", "failed" and "unfinished"."""
        if self.finished:
            return "finished"
        return "failed" if self.failure else "unfinished"


def read_runs(paths: Sequence[Path], at_steps: int | None = None, labels: Mapping[Path, str] = {}) -> list[RunLog]:
    """Read every run at or below `paths`. `labels` names the method of all runs below a folder."""
    folders: list[Path] = []
    for path in paths:
        found = [folder.resolve() for folder in find_run_folders(path)]
        if not found:
            raise InputError(f"{path} is not a run folder, and holds none: it has no {RECORD}.")
        folders += [folder for folder in found if folder not in folders]
    shared_parent = Path(os.path.commonpath([folder.parent for folder in folders]))
    runs = []
    for folder in folders:
        label = next((labels[above] for above in (folder, *folder.parents) if above in labels), None)
        runs.append(_read_run(RunFolder(folder), str(folder.relative_to(shared_parent)), label, at_steps))
    return runs


def _read_run(folder: RunFolder, name: str, label: str | None, at_steps: int | None) -> RunLog:
    record = folder.record()
    assert record is not None
    config = replace(privacy.shareable(record.config), defaults=record.as_asked.defaults)

    first_scores: dict[int, Evaluation] = {}  # a version is scored a second time if its task has changed
    for evaluation in folder.read_evaluations():
        first_scores.setdefault(evaluation.version, evaluation)
    evaluations = list(first_scores.values())

    if at_steps is not None:
        last = _scores_at(at_steps, evaluations, config)
    else:
        last = folder.read_last_scores() if record.finished else {}
    return RunLog(
        name=name,
        label=label or config.log.label,
        config=config,
        finished=record.finished is not None,
        evaluations=evaluations,
        earlier_evaluations=folder.read_evaluations_before_added_tasks(),
        metrics=read_rows(folder.metrics),
        best=folder.read_best_scores(),
        last=last,
        at_steps=at_steps,
        origin=record.origin,
        failure=record.failure,
        signatures=record.signatures,
    )


def _scores_at(steps: int, evaluations: Sequence[Evaluation], config: Config) -> Scores:
    """Find the score that was due at `steps`. Steps arrive in chunks, so its version was published a little later."""
    candidates = [score for score in evaluations if steps <= score.env_steps < steps + config.eval.every_steps]
    return {"selected": min(candidates, key=lambda score: score.env_steps)} if candidates else {}
