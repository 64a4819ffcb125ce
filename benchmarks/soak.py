"""Kill or freeze a real run's trainer and workers at random, and check after each fault that nothing broke.

The command exits with status 1 at the first of these: a failed resume, a worker that outlives its trainer, a version
number that is used twice, a best file that does not earn its score, or a client's episode that is lost or counted
twice.
"""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks import measuring
from benchmarks.loop_soak import LoopSoak
from benchmarks.trainer_process import TrainerProcess, assignments
from collectors.checkpoint_scoring import evaluate
from collectors.chosen_tasks import choose_tasks
from mtsac.acting.policy import Policy
from mtsac.cli import common
from mtsac.errors import RunError
from mtsac.store.checkpoint import read_checkpoint

SETTINGS = {
    "tasks": [{"name": f"gravity {g}", "gym": "Pendulum-v1", "kwargs": {"g": g}} for g in (5, 10)],
    "network": {"hidden": [32, 32], "critic_hidden": None},
    "train": {"total_steps": 10**12, "warmup_steps": 400, "updates_per_step": 0.02, "compile": False},
    "train.save_every_seconds": 0.5,
    "sac": {"batch_size": 64, "replay_size": 50_000},
    "workers": {"collectors": 1, "evaluators": 1, "timeout_seconds": 5},
    "eval": {"every_steps": 800, "episodes": 1, "keep_top": 2},
    "log": {"every_seconds": 0.2, "tensorboard": False},
}
PATIENCE = 180
ORPHAN_SECONDS = 10


class Soak:
    """A run with simulated tasks. `faults` maps each fault's name to the function that causes it."""

    def __init__(self, run_dir: Path, rng: random.Random) -> None:
        self._rng = rng
        self._start = partial(TrainerProcess, "smoke.yaml", run_dir, assignments(SETTINGS))
        self.run = self._start()
        self._best = -float("inf")
        self.faults: dict[str, Callable[[], None]] = {
            "trainer killed": partial(self._end_trainer, signal.SIGKILL),
            "trainer killed in mid-save": self._kill_in_mid_save,
            "trainer terminated": partial(self._end_trainer, signal.SIGTERM),
            "trainer frozen": lambda: self._freeze(self.run.process),
            "collector killed": lambda: self._worker("collect").kill(),
            "evaluator killed": lambda: self._worker("evaluate").kill(),
            "collector frozen": lambda: self._freeze(self._worker("collect")),
            "evaluator frozen": lambda: self._freeze(self._worker("evaluate")),
        }

    def check(self) -> None:
        """Check that the run collects and scores again, and that its best file earns the best score."""
        run = self.run
        steps = run.latest("env_steps")
        scored = len(run.folder.read_evaluations())
        self._wait(lambda: run.latest("env_steps") > steps and len(run.folder.read_evaluations()) > scored)
        rows = run.folder.read_evaluations()
        best = read_checkpoint(run.folder.best)
        versions = [row.version for row in rows]
        _require(versions == sorted(set(versions)), "a version was scored twice, or out of order")
        earned = evaluate(best, choose_tasks(best, ()), Policy(best.snapshot), best.plan)
        _require(earned == best.evaluation, "the best file does not earn its score")
        _require(earned.mean_return >= max(self._best, *(row.mean_return for row in rows)), "the best score fell")
        self._best = earned.mean_return

    def close(self) -> None:
        self.run.close()

    def _wait(self, condition: Callable[[], object], every: float = 0.1) -> None:
        self.run.wait_until(condition, every, PATIENCE)

    def _worker(self, role: str) -> psutil.Process:
        def found() -> list[psutil.Process]:
            with suppress(psutil.Error):
                return [child for child in self.run.process.children() if f"collectors.{role}" in child.cmdline()]
            return []

        self._wait(found)
        return found()[0]

    def _freeze(self, process: psutil.Process) -> None:
        """Pause a process for a random time, which may be shorter or longer than the workers' timeout."""
        process.suspend()
        time.sleep(self._rng.uniform(0.5, 7))
        with suppress(psutil.NoSuchProcess):
            process.resume()

    def _kill_in_mid_save(self) -> None:
        deadline = time.monotonic() + PATIENCE
        while True:
            if any(self.run.folder.resume.glob("state-*.partial")):
                self.run.process.suspend()
                time.sleep(0.05)
                if any(self.run.folder.resume.glob("state-*.partial")):
                    break
                self.run.process.resume()
            _require(time.monotonic() < deadline, "no save began")
        self._end_trainer(signal.SIGKILL)

    def _end_trainer(self, number: int) -> None:
        old = self.run
        workers = self.run.process.children(recursive=True)
        old.process.send_signal(number)
        _require(old.process.wait(20) in (-signal.SIGKILL, 128 + signal.SIGTERM), f"an unclean stop:\n{old.output}")
        deadline = time.monotonic() + ORPHAN_SECONDS
        while any(map(_is_alive, workers)):
            _require(time.monotonic() < deadline, "a worker outlived its trainer")
            time.sleep(0.1)
        self._resume()

    def _resume(self) -> None:
        """Start the trainer again. Check that it resumes, and uses no version number a second time."""
        scores = self.run.folder.read_evaluations()
        metrics = self.run.rows()
        used = max(scores[-1].version, self.run.latest("version"))
        self.run = run = self._start()

        def logged() -> list[int]:
            """List the versions in the new trainer's rows of metrics."""
            return [row["version"] for row in run.rows() if row not in metrics]

        def scored() -> list[int]:
            """List the newly scored versions. The first new row is skipped, as it may be rebuilt from an old file."""
            return [row.version for row in run.folder.read_evaluations()[len(scores) + 1 :]]

        self._wait(lambda: scored() and logged())
        _require("damaged" not in run.output and "resuming from" in run.output, f"a failed resume:\n{run.output}")
        first = min(*logged(), *scored())
        _require(first > used, f"a version number was used again: {first}, after {used}")


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _require(condition: object, failure: str) -> None:
    if not condition:
        raise RunError(failure)


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    rng = random.Random(arguments.seed)
    done = Counter[str]()
    reached = {}
    for kind in (Soak, LoopSoak):
        with tempfile.TemporaryDirectory() as scratch, closing(kind(Path(scratch, "run"), rng)) as soak:
            reached[kind.__name__] = _survive(soak, arguments.faults, rng, done)
    return {"faults_survived": done.total(), "kinds": dict(sorted(done.items())), **reached}


def _survive(soak: Any, faults: int, rng: random.Random, done: Counter[str]) -> dict[str, int]:
    """Cause `faults` faults in random order, with a check after each. Return how far the run got."""
    soak.check()
    deck: list[str] = []
    for _ in range(faults):
        deck = deck or rng.sample(list(soak.faults), len(soak.faults))  # so that a short round has every kind
        time.sleep(rng.uniform(0, 0.7))
        kind = deck.pop()
        measuring.tell(f"fault {done.total() + 1}: {kind}")
        soak.faults[kind]()
        soak.check()
        done[kind] += 1
    return {"env_steps": soak.run.latest("env_steps"), "scores": len(soak.run.folder.read_evaluations())}


if __name__ == "__main__":
    parser = measuring.parser("soak", __doc__)
    parser.add_argument(
        "--faults", type=common.positive_int, default=100, help="the faults in each half (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="decides the faults' order and timing")
    measuring.main(parser, measure)
