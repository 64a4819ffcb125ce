"""Where a sweep's runs are carried out. Each is the ordinary train command, in a process of its own."""

import argparse
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from mtsac import processes
from mtsac.config.document import parse_document
from mtsac.errors import InputError, first_line, require_extra
from mtsac.processes import StopRequest
from mtsac.sweeping.freezing import SETTINGS
from mtsac.sweeping.trials import Trial

_SAVE_SECONDS = 120  # that a run gets, once it is asked to stop


@dataclass
class Launch:
    """Trains one run, on whatever machine calls it, and returns the exit status."""

    arguments: list[str]
    log: Path
    cpus: int
    folder: str = field(default_factory=os.getcwd)
    imports: list[str] = field(default_factory=lambda: list(map(os.path.abspath, sys.path)))

    @classmethod
    def of(cls, trial: Trial, cpus: int) -> "Launch":
        # `freeze` has held the folder's settings and code against the user's own.
        arguments = [
            f"--config={trial.folder / SETTINGS}",
            f"--run-dir={trial.folder}",
            "--run-code",
            "--trust-imports",
        ]
        return cls(arguments + ["--inline"] * (cpus == 1), trial.log.absolute(), cpus)

    def __call__(self, stop: threading.Event | None = None) -> int:
        os.chdir(self.folder)
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            environment = {"MTSAC_CPUS": str(self.cpus), "PYTHONPATH": os.pathsep.join(self.imports)}
            child = processes.Child("mtsac.train", self.arguments, log, **environment)
        # submitit would ignore the SIGTERM by which Slurm cancels a job, and Slurm signals only this process.
        with StopRequest() as request:
            try:
                while child.poll() is None and not request.number and not (stop or threading.Event()).wait(0.1):
                    pass
            finally:
                child.end(grace=_SAVE_SECONDS)
        return child.poll() or 0

    def checkpoint(self) -> Any:
        """Submitit's hook at the time limit: to run the same again is to resume."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


class Pending(Protocol):
    def done(self) -> bool: ...

    def result(self) -> int: ...


class Place(Protocol):
    def submit(self, launch: Launch) -> Pending: ...

    def close(self) -> None:
        """Runs that are still going save and stop."""


class Local:
    def __init__(self, at_once: int, arguments: argparse.Namespace) -> None:
        self._threads, self._stop = ThreadPoolExecutor(at_once), threading.Event()

    def submit(self, launch: Launch) -> Pending:
        return self._threads.submit(launch, self._stop)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._stop.set()
        self._threads.shutdown()


class Slurm:
    def __init__(self, at_once: int, arguments: argparse.Namespace) -> None:
        require_extra("--on slurm", "submitit", "slurm")
        import submitit

        pairs = (text.partition("=") for text in arguments.slurm)
        given = {key: parse_document(value.encode(), f"--slurm {key}").value for key, _, value in pairs}
        self._jobs: list[Any] = []
        try:
            self._executor = submitit.AutoExecutor(
                arguments.out / "slurm", given.pop("cluster", "slurm"), slurm_max_num_timeout=100
            )
            usual = {"name": "mtsac", "timeout_min": 120, "mem_gb": 4, "cpus_per_task": arguments.cpus_per_run}
            self._executor.update_parameters(**usual | given)
        except (RuntimeError, NameError, ValueError, AssertionError) as error:
            raise InputError(f"cannot use Slurm: {first_line(error)}") from None

    def submit(self, launch: Launch) -> Pending:
        self._jobs.append(self._executor.submit(launch))
        job: Pending = self._jobs[-1]
        return job

    def close(self) -> None:
        running = [job for job in self._jobs if not job.done()]
        for job in running:
            if process := getattr(job, "_process", None):
                process.terminate()  # as Slurm does. Cancelling its local stand-in would leave a second to save in.
            else:
                job.cancel(check=False)
        deadline = time.monotonic() + _SAVE_SECONDS
        while any(not job.done(force_check=True) for job in running) and time.monotonic() < deadline:
            time.sleep(1)


class Ray:
    def __init__(self, at_once: int, arguments: argparse.Namespace) -> None:
        require_extra("--on ray", "ray", "ray")
        import ray

        from mtsac.workers.ray_launcher import start_ray

        start_ray(arguments.ray_address, local_cpus=at_once * arguments.cpus_per_run)
        self._ray = ray

    def submit(self, launch: Launch) -> Pending:
        pending: Pending = self._ray.remote(num_cpus=launch.cpus)(Launch.__call__).remote(launch).future()
        return pending

    def close(self) -> None:
        self._ray.shutdown()


PLACES: dict[str, Callable[[int, argparse.Namespace], Place]] = {"local": Local, "slurm": Slurm, "ray": Ray}
