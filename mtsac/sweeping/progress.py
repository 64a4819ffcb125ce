"""Sees a sweep's runs to their end, with one view of them all."""

import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress

from rich.live import Live
from rich.text import Text

from mtsac.errors import InputError, Interrupted, MtsacError, first_line
from mtsac.processes import StopRequest
from mtsac.service.run import Run, Stage
from mtsac.store.logs import read_rows
from mtsac.store.run_folder import RunFolder
from mtsac.sweeping.places import Launch, Pending, Place
from mtsac.sweeping.trials import Trial

log = logging.getLogger(__name__)

_LIVE_SECONDS, _LINE_SECONDS = 2.0, 30.0


def carry_out(trials: Sequence[Trial], open_place: Callable[[], Place], cpus: int) -> dict[str, str]:
    """Return the cause of each failure, by the run's name."""
    failures: dict[str, str] = {}
    to_do = [trial for trial in trials if not _is_done(trial)]
    log.info(f"runs: {len(trials)}, finished already: {len(trials) - len(to_do)}")
    if not to_do:
        return failures
    view = Live(transient=True, auto_refresh=False) if sys.stdout.isatty() else None
    with StopRequest() as stop, closing(open_place()) as place, view or nullcontext():
        pending = [(trial, place.submit(Launch.of(trial, cpus))) for trial in to_do]
        shown = time.monotonic()
        while pending:
            time.sleep(0.1)
            if stop.number:
                raise Interrupted(stop.number, "The same command resumes the sweep.")
            for trial, job in [pair for pair in pending if pair[1].done()]:
                pending.remove((trial, job))
                if cause := _failure(trial, job):
                    failures[trial.name] = cause
                    with suppress(MtsacError, OSError):  # so that the report names it
                        RunFolder(trial.folder).note_failure(cause.removesuffix(f". See {trial.log}"))
                    log.warning(f"{trial.name} failed: {cause}")
                else:
                    log.info(f"finished {trial.name}: {_position(trial)}")
            if time.monotonic() - shown > (_LIVE_SECONDS if view else _LINE_SECONDS):
                shown, text = time.monotonic(), _overview(len(trials), [trial for trial, _ in pending])
                view.update(Text(text), refresh=True) if view else log.info(text)
    return failures


def _is_done(trial: Trial) -> bool:
    folder = RunFolder(trial.folder)
    try:
        return Run(folder, trial.config).stage is Stage.DONE
    except InputError:  # its own command will say so, and fail alone
        return False
    finally:
        folder.close()


def _failure(trial: Trial, job: Pending) -> str | None:
    try:
        status = job.result()
    except Exception as error:  # the cluster lost it
        return first_line(error)
    if status == 0:
        return None if _is_done(trial) else f"its last scores are missing. See {trial.log}"
    errors = [line for line in trial.log.read_text(errors="replace").splitlines() if line.startswith("error: ")]
    last_error = f" ({errors[-1].removeprefix('error: ')})" if errors and status in (1, 2) else ""
    return f"exit status {status}{last_error}. See {trial.log}"


def _overview(total: int, left: Sequence[Trial]) -> str:
    lines = [f"  {trial.name}: {position}" for trial in left if (position := _position(trial))]
    return "\n".join([f"{total - len(left)} of {total} runs have ended", *lines])


def _position(trial: Trial) -> str:
    folder = RunFolder(trial.folder)
    with suppress(InputError, OSError, IndexError):  # it has not begun
        row, scores = read_rows(folder.metrics)[-1], folder.read_evaluations()
        progress = trial.config.train.progress(row["env_steps"], row["seconds"])
        return f"{progress:.0%}, {row['env_steps']:,} steps, {scores[-1].headline() if scores else 'no score yet'}"
    return ""
