"""Submits a sweep's unfinished runs, shows their progress, and waits until all have ended."""

import logging
import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress

from rich.live import Live
from rich.text import Text

from mtsac.errors import InputError, Interrupted, MtsacError, first_line
from mtsac.processes import StopRequest
from mtsac.service.run import Run, Stage
from mtsac.store.logs import read_rows
from mtsac.store.run_folder import RunFolder
from mtsac.sweeping.launching import Job, Submit, TrainCommand
from mtsac.sweeping.trials import Trial

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LIVE_VIEWS = 2.0
_SECONDS_BETWEEN_LOG_LINES = 30.0


def run_trials(trials: Sequence[Trial], backend: AbstractContextManager[Submit], cpus_per_run: int) -> dict[str, str]:
    """Train every trial that is not finished. Return the cause of each failure, by the trial's name."""
    unfinished = [trial for trial in trials if not _is_finished(trial)]
    log.info(f"runs: {len(trials)}, finished already: {len(trials) - len(unfinished)}")
    if not unfinished:
        return {}

    failures = {}
    view = Live(transient=True, auto_refresh=False) if sys.stdout.isatty() else None
    seconds_between_views = _SECONDS_BETWEEN_LIVE_VIEWS if view else _SECONDS_BETWEEN_LOG_LINES
    with StopRequest() as stop, backend as submit, view or nullcontext():
        running = [(trial, submit(TrainCommand.of(trial, cpus_per_run))) for trial in unfinished]
        last_shown = time.monotonic()
        while running:
            time.sleep(0.1)
            if stop.number:
                raise Interrupted(stop.number, "The same command resumes the sweep.")
            ended = [(trial, job) for trial, job in running if job.done()]
            for trial, job in ended:
                running.remove((trial, job))
                if cause := _find_failure(trial, job):
                    failures[trial.name] = cause
                    _record_failure(trial, cause)
                else:
                    log.info(f"finished {trial.name}: {_describe_progress(trial)}")
            if time.monotonic() - last_shown > seconds_between_views:
                last_shown = time.monotonic()
                _show_overview(view, len(trials), [trial for trial, _ in running])
    return failures


def _is_finished(trial: Trial) -> bool:
    with closing(RunFolder(trial.folder)) as folder:
        try:
            return Run(folder, trial.config).stage is Stage.DONE
        except InputError:  # the trial's own command will meet this error too, and fail without stopping the others
            return False


def _find_failure(trial: Trial, job: Job) -> str | None:
    """Return why a job that has ended failed, or None if its run is finished."""
    try:
        status = job.result()
    except Exception as error:  # the cluster lost the job
        return first_line(error)
    if status == 0:
        return None if _is_finished(trial) else f"its last scores are missing. See {trial.log}"
    errors = [line for line in trial.log.read_text(errors="replace").splitlines() if line.startswith("error: ")]
    last_error = f" ({errors[-1].removeprefix('error: ')})" if errors and status in (1, 2) else ""
    return f"exit status {status}{last_error}. See {trial.log}"


def _record_failure(trial: Trial, cause: str) -> None:
    """Log the failure, and note it in the run's folder so that the report names it."""
    with suppress(MtsacError, OSError):
        RunFolder(trial.folder).note_failure(cause.removesuffix(f". See {trial.log}"))
    log.warning(f"{trial.name} failed: {cause}")


def _show_overview(view: Live | None, total: int, running: Sequence[Trial]) -> None:
    lines = [f"{total - len(running)} of {total} runs have ended"]
    lines += [f"  {trial.name}: {progress}" for trial in running if (progress := _describe_progress(trial))]
    if view:
        view.update(Text("\n".join(lines)), refresh=True)
    else:
        log.info("\n".join(lines))


def _describe_progress(trial: Trial) -> str:
    """Describe how far a trial is, and its latest score. Return "" if it has not logged anything yet."""
    folder = RunFolder(trial.folder)
    with suppress(InputError, OSError, IndexError):
        latest = read_rows(folder.metrics)[-1]
        scores = folder.read_evaluations()
        progress = trial.config.train.progress(latest["env_steps"], latest["seconds"])
        return f"{progress:.0%}, {latest['env_steps']:,} steps, {scores[-1].headline() if scores else 'no score yet'}"
    return ""
