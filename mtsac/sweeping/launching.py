"""Launches a sweep's runs on this machine, on Slurm or on Ray. Each run is the ordinary train command.

Each backend is a context manager that gives a function to submit a run. When the block ends, the runs that are still
going save and stop.
"""

import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from mtsac import processes
from mtsac.config.document import parse_document
from mtsac.errors import InputError, first_line, require_extra
from mtsac.processes import StopRequest
from mtsac.sweeping.freezing import SETTINGS
from mtsac.sweeping.trials import Trial

_SAVE_SECONDS = 120  # how long a run may take to save, once it is asked to stop


@dataclass
class TrainCommand:
    """The command that trains one run. It can be pickled, and called on any machine that shares the file system."""

    arguments: list[str]
    log: Path
    cpus: int
    needs_gpu: bool = False
    slot: int = 0  # tells apart the runs that train on one machine at the same time, so that they can share its GPUs
    working_folder: str = field(default_factory=os.getcwd)
    python_path: list[str] = field(default_factory=lambda: list(map(os.path.abspath, sys.path)))

    @classmethod
    def of(cls, trial: Trial, cpus: int) -> "TrainCommand":
        """Make the command for a trial whose folder `freeze` has prepared."""
        arguments = [f"--config={trial.folder / SETTINGS}", f"--run-dir={trial.folder}", "--run-code"]
        arguments.append("--trust-imports")  # `freeze` has checked the folder's settings and code against the user's
        if cpus == 1:
            arguments.append("--inline")
        return cls(arguments, trial.log.absolute(), cpus, needs_gpu=trial.config.train.device.startswith("cuda"))

    def __call__(self, stop: threading.Event | None = None) -> int:
        """Train in a child process until the run ends, `stop` is set or a signal comes. Return the exit status."""
        stop = stop or threading.Event()
        os.chdir(self.working_folder)
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            variables = {"MTSAC_CPUS": str(self.cpus), "MTSAC_SLOT": str(self.slot)}
            variables["PYTHONPATH"] = os.pathsep.join(self.python_path)
            child = processes.Child("mtsac.train", self.arguments, log, **variables)
        # Slurm cancels a job by sending SIGTERM to this process alone, and submitit would ignore that signal.
        with StopRequest() as signalled:
            try:
                while child.poll() is None and not signalled.number and not stop.is_set():
                    stop.wait(0.1)
            finally:
                child.end(grace=_SAVE_SECONDS)
        return child.poll() or 0

    def checkpoint(self) -> Any:
        """Requeue the command, which then resumes the run. submitit calls this at the job's time limit."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


class Job(Protocol):
    """A submitted command: a `Future`, or a job of submitit's. Its result is the exit status."""

    def done(self) -> bool: ...

    def result(self) -> int: ...


Submit = Callable[[TrainCommand], Job]


@contextmanager
def on_this_machine(runs_at_once: int) -> Iterator[Submit]:
    """Launch runs as child processes of this one."""
    stop = threading.Event()
    own, slots = threading.local(), itertools.count()  # each thread has one slot
    with ThreadPoolExecutor(runs_at_once, initializer=lambda: setattr(own, "slot", next(slots))) as threads:
        try:
            yield lambda command: threads.submit(lambda: replace(command, slot=own.slot)(stop))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            stop.set()


@contextmanager
def on_slurm(log_folder: Path, cpus_per_run: int, options: Sequence[str]) -> Iterator[Submit]:
    """Launch runs as Slurm jobs, through submitit. `options` are the KEY=VALUE texts of --slurm."""
    require_extra("--on slurm", "submitit", "slurm")
    import submitit

    parameters: dict[str, Any] = {"name": "mtsac", "timeout_min": 120, "mem_gb": 4, "cpus_per_task": cpus_per_run}
    for option in options:
        key, _, value = option.partition("=")
        parameters[key] = parse_document(value.encode(), f"--slurm {key}").value
    try:
        executor = submitit.AutoExecutor(log_folder, parameters.pop("cluster", "slurm"), slurm_max_num_timeout=100)
        executor.update_parameters(**parameters)
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        raise InputError(f"cannot use Slurm: {first_line(error)}") from None

    jobs: list[Any] = []

    def submit(command: TrainCommand) -> Job:
        job: Job = executor.submit(command)
        jobs.append(job)
        return job

    try:
        yield submit
    finally:
        _stop_slurm_jobs([job for job in jobs if not job.done()])


def _stop_slurm_jobs(jobs: Sequence[Any]) -> None:
    """Cancel the jobs, and wait until they have saved."""
    for job in jobs:
        if process := getattr(job, "_process", None):
            process.terminate()  # submitit's local stand-in for Slurm would kill a cancelled job after one second
        else:
            job.cancel(check=False)
    deadline = time.monotonic() + _SAVE_SECONDS
    while any(not job.done(force_check=True) for job in jobs) and time.monotonic() < deadline:
        time.sleep(1)


@contextmanager
def on_ray(address: str | None, local_cpus: int) -> Iterator[Submit]:
    """Launch runs as Ray tasks. Without an `address`, start a local Ray with `local_cpus`."""
    require_extra("--on ray", "ray", "ray")
    import ray

    from mtsac.workers.ray_launcher import start_ray

    def submit(command: TrainCommand) -> Job:
        gpus = gpu_share(command, ray.cluster_resources())
        job: Job = ray.remote(num_cpus=command.cpus, num_gpus=gpus)(TrainCommand.__call__).remote(command).future()
        return job

    start_ray(address, local_cpus=local_cpus)
    try:
        yield submit
    finally:
        ray.shutdown()


def gpu_share(command: TrainCommand, cluster: Mapping[str, float]) -> float:
    """Return how much of a GPU a run reserves on Ray: its share of the cluster's CPUs, and at most one GPU."""
    if not command.needs_gpu:
        return 0.0
    if not cluster.get("GPU"):
        raise InputError("'train.device' asks for a GPU, and the Ray cluster has none.")
    return 1 / math.ceil(cluster["CPU"] / command.cpus / cluster["GPU"])
