"""The second half of `benchmarks.soak`: faults around a user's own loop, which is behind a bad link.

When this module is run as a program, it is that loop.
"""

import math
import random
import resource
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import minari
import numpy as np

from benchmarks.bad_link import BadLink
from benchmarks.trainer_process import TrainerProcess, assignments
from collectors.client import CollectorClient
from mtsac.errors import RunError

STEPS = 5
PATIENCE = 180
NOISE = 2000  # the 16-bit numbers in each observation. They make an episode 24 kB, even compressed.
OBSERVATION = {"state": {"shape": [2], "dtype": "float64"}, "noise": {"shape": [NOISE], "dtype": "uint16"}}
TASK = {"observation": OBSERVATION, "action": {"shape": [1], "low": -1, "high": 1}, "max_steps": STEPS}
SETTINGS = {
    "tasks": [{"name": "loop", "external": TASK}],
    "policy.sees": ["state"],
    "sac.replay_size": 2000,
    "train": {"total_steps": 10**12, "updates_per_step": 0.2, "spare_updates_per_step": 0, "compile": False},
    "train.save_every_seconds": 2,
    "workers": {"collectors": 0, "evaluators": 0},
    "eval": {"every_steps": 50, "episodes": 2},
    "log": {"every_seconds": 0.2, "tensorboard": False},
}


@contextmanager
def full_disk(process_id: int) -> Iterator[None]:
    """Simulate a full disk: make a process's writes fail once a file has a kilobyte."""
    usual = resource.prlimit(process_id, resource.RLIMIT_FSIZE)
    resource.prlimit(process_id, resource.RLIMIT_FSIZE, (1000, usual[1]))
    yield
    if Path(f"/proc/{process_id}").exists():
        resource.prlimit(process_id, resource.RLIMIT_FSIZE, usual)


class LoopSoak:
    """A trainer, a loop and the link between them. `faults` maps each fault's name to the function that causes it."""

    def __init__(self, run_dir: Path, rng: random.Random) -> None:
        self._start = partial(TrainerProcess, "smoke.yaml", run_dir, assignments(SETTINGS))
        self.run = self._start()
        self.run.wait_until((file := run_dir / "connection.json").exists, patience=PATIENCE)
        self._link = BadLink(file, run_dir.with_name("connection.json"), rng)
        self._ended: list[int] = []  # the number of each episode that the loop has ended
        self._loop = self._start_loop()
        self.faults: dict[str, Callable[[], None]] = {
            "a loop's trainer killed": self._kill_trainer,
            "loop killed with episodes unsent": self._kill_loop,
            "a loop's link cut": self._cut_link,
            "a loop's link slow": partial(self._deliver_through, "bytes_a_second", 6000),
            "a loop's link flapping": partial(self._deliver_through, "bytes_a_connection", 12_000),
            "a loop's disk full": self._fill_loops_disk,
            "a loop's trainer's disk full": self._fill_trainers_disk,
        }

    def check(self) -> None:
        """Check that scoring goes on, and that each ended episode is stored once and counted once."""
        run = self.run
        ended = len(self._ended)
        scored = len(run.folder.read_evaluations())
        run.wait_until(lambda: len(self._ended) > ended and len(run.folder.read_evaluations()) > scored, 0.1, PATIENCE)
        wanted = set(self._ended)
        run.wait_until(lambda: wanted <= dict(self._kept()).keys(), 0.5, PATIENCE)
        least = self._training_steps()
        rows = len(run.rows())
        run.wait_until(lambda: len(run.rows()) > rows + 1, 0.1, PATIENCE)
        counted = run.latest("env_steps")
        rows = len(run.rows())
        # By then the dataset lists every counted episode.
        run.wait_until(lambda: len(run.rows()) > rows + 1, 0.1, PATIENCE)
        kept = self._kept()
        if len(dict(kept)) != len(kept) or not least <= counted <= self._training_steps():
            raise RunError(f"an episode was lost or counted twice: {counted} steps, where the disk had {least}")

    def close(self) -> None:
        self._loop.kill()
        self._loop.wait()
        self._link.close()
        self.run.close()

    def _start_loop(self) -> subprocess.Popen[bytes]:
        loop = subprocess.Popen([sys.executable, "-m", __name__, str(self._link.file)], stdout=subprocess.PIPE)
        threading.Thread(target=self._ended.extend, args=[map(int, loop.stdout or ())], daemon=True).start()
        return loop

    def _kept(self) -> list[tuple[int, str]]:
        """List the number and the purpose of each episode that the run has stored."""
        if not (data := self.run.folder.episodes / "loop" / "mtsac-v0" / "data").joinpath("metadata.json").exists():
            return []
        dataset = minari.MinariDataset(data)
        metadata = dataset.storage.get_episode_metadata(dataset.episode_indices)
        return [
            (int(episode.observations["state"][0, 0]), entry["purpose"])
            for episode, entry in zip(dataset, metadata, strict=False)
        ]

    def _training_steps(self) -> int:
        return STEPS * sum(purpose == "training" for _, purpose in self._kept())

    def _await_ended_episodes(self) -> None:
        """Wait until the loop has ended five more episodes, which it must do even without its trainer."""
        ended = len(self._ended)
        deadline = time.monotonic() + PATIENCE
        while len(self._ended) < ended + 5:
            if time.monotonic() > deadline:
                raise RunError("the loop was held up")
            time.sleep(0.1)

    def _kill_trainer(self) -> None:
        self.run.process.send_signal(signal.SIGKILL)
        self.run.process.wait()
        self._await_ended_episodes()
        self.run = self._start()

    def _cut_link(self, then: Callable[[], object] = lambda: None) -> None:
        self._link.is_down = True
        self._await_ended_episodes()
        then()
        self._link.is_down = False

    def _kill_loop(self) -> None:
        self._cut_link(then=self._loop.kill)
        self._loop.wait()
        self._loop = self._start_loop()

    def _deliver_through(self, limit: str, value: float) -> None:
        """Limit the link so that no episode crosses it in one piece, until two episodes have arrived."""
        setattr(self._link, limit, value)
        self._await_stored_episodes(2)
        setattr(self._link, limit, math.inf)

    def _fill_loops_disk(self) -> None:
        """Check that episodes still arrive from memory, and that the loop waits if the trainer is away too."""
        with full_disk(self._loop.pid):
            self._await_stored_episodes(5)
            self._link.is_down = True
            ended = len(self._ended)
            time.sleep(6)
            if len(self._ended) > ended + 2:  # one episode may have just arrived, and one may have been running
                raise RunError("the loop went on with episodes that it could neither store nor send")
        self._link.is_down = False

    def _fill_trainers_disk(self) -> None:
        with full_disk(self.run.process.pid):
            self.run.process.wait(PATIENCE)
        self._await_ended_episodes()
        self.run = self._start()

    def _await_stored_episodes(self, count: int) -> None:
        wanted = len(self._kept()) + count
        self.run.wait_until(lambda: len(self._kept()) >= wanted, 0.5, PATIENCE)


if __name__ == "__main__":
    rng = np.random.default_rng()
    with CollectorClient(sys.argv[1]) as client:
        for episode in client.episodes():
            number = uuid.uuid4().int % 2**40
            for step in range(STEPS):
                action = episode.act({"state": [number, step], "noise": rng.integers(2**16, size=NOISE)})
                episode.reward(action[0])
                time.sleep(0.06)
            episode.end({"state": [number, STEPS], "noise": np.zeros(NOISE)})
            print(number, flush=True)
