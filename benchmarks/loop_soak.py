"""The soak's second half: a user's own loop, behind a link with delay and loss. Run as a module, this is that loop."""

import json
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import minari

from benchmarks.trainer_process import TrainerProcess, assignments
from collectors.client import CollectorClient
from mtsac.errors import RunError

STEPS, PATIENCE = 5, 180
TASK = {"observation": {"shape": [2], "dtype": "float64"}, "action": {"shape": [1], "low": -1, "high": 1}}
SETTINGS = {
    "tasks": [{"name": "loop", "external": TASK | {"max_steps": STEPS}}],
    "train": {"total_steps": 10**12, "updates_per_step": 0.2, "spare_updates_per_step": 0, "compile": False},
    "train.save_every_seconds": 2,
    "workers": {"collectors": 0, "evaluators": 0},
    "eval": {"every_steps": 50, "episodes": 2},
    "log": {"every_seconds": 0.2, "tensorboard": False},
}


class BadLink:
    """A relay on loopback. It delays what it carries, and loses some of it, with the connection."""

    def __init__(self, port: int, rng: random.Random) -> None:
        self.cut, self._target, self._rng = False, port, rng
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while self.listener.fileno() >= 0:
            with suppress(OSError):
                ends = self.listener.accept()[0], socket.create_connection(("127.0.0.1", self._target))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source: socket.socket, sink: socket.socket) -> None:
        with source, suppress(OSError):
            while (data := source.recv(2**20)) and self._rng.random() > 0.01:
                time.sleep(self._rng.uniform(0.005, 0.04))
                sink.sendall(b"" if self.cut else data)
            sink.shutdown(socket.SHUT_RDWR)


class LoopSoak:
    def __init__(self, run_dir: Path, rng: random.Random) -> None:
        self._rng, self._ended = rng, run_dir.with_name("ended.jsonl")
        self._start = partial(TrainerProcess, "smoke.yaml", run_dir, assignments(SETTINGS))
        self.run, self._copy = self._start(), run_dir.with_name("connection.json")
        self.run.wait_until((file := run_dir / "connection.json").exists, patience=PATIENCE)
        connection = json.loads(file.read_text())
        self._link = BadLink(int(connection["address"].rpartition(":")[2]), rng)
        self._copy.write_text(
            json.dumps(connection | {"address": f"tcp://127.0.0.1:{self._link.listener.getsockname()[1]}"})
        )
        self._ended.touch()
        self._loop = self._start_loop()
        self.faults: dict[str, Callable[[], None]] = {
            "a loop's trainer killed": self._kill_trainer,
            "loop killed with episodes unsent": self._kill_loop,
            "a loop's link cut": self._cut_link,
        }

    def check(self) -> None:
        """Each episode that the loop has ended arrives once, on disk and in the trainer's count, and scores go on."""
        run, (ended, scored) = self.run, (len(self._ends()), len(self.run.folder.read_evaluations()))
        run.wait_until(lambda: len(self._ends()) > ended and len(run.folder.read_evaluations()) > scored, 0.1, PATIENCE)
        wanted = {number for number, _ in self._ends()}
        run.wait_until(lambda: wanted <= dict(self._kept()).keys(), 0.5, PATIENCE)
        least, rows = self._training_steps(), len(run.rows())
        run.wait_until(lambda: len(run.rows()) > rows + 1, 0.1, PATIENCE)
        counted, kept = run.latest("env_steps"), self._kept()
        if len(dict(kept)) != len(kept) or not least <= counted <= self._training_steps():
            raise RunError(f"an episode was lost or counted twice: {counted} steps, where the disk had {least}")

    def close(self) -> None:
        self._loop.kill()
        self._loop.wait()
        self._link.listener.close()
        self.run.close()

    def _start_loop(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen([sys.executable, "-m", __name__, str(self._copy), str(self._ended)])

    def _ends(self) -> list[list[int]]:
        return [json.loads(line) for line in self._ended.read_text().split("\n")[:-1]]

    def _kept(self) -> list[tuple[int, str]]:
        if not (data := self.run.folder.episodes / "loop" / "mtsac-v0" / "data").joinpath("metadata.json").exists():
            return []
        dataset = minari.MinariDataset(data)
        facts = dataset.storage.get_episode_metadata(dataset.episode_indices)
        return [(int(one.observations[0, 0]), fact["purpose"]) for one, fact in zip(dataset, facts, strict=False)]

    def _training_steps(self) -> int:
        return STEPS * sum(purpose == "training" for _, purpose in self._kept())

    def _while_the_loop_goes_on(self) -> None:
        ended, deadline = len(self._ends()), time.monotonic() + PATIENCE
        while len(self._ends()) < ended + 5:
            if time.monotonic() > deadline:
                raise RunError("the loop was held up")
            time.sleep(0.1)

    def _kill_trainer(self) -> None:
        self.run.process.send_signal(signal.SIGKILL)
        self.run.process.wait()
        self._while_the_loop_goes_on()
        self.run = self._start()

    def _cut_link(self, then: Callable[[], object] = lambda: None) -> None:
        self._link.cut = True
        self._while_the_loop_goes_on()
        then()
        self._link.cut = False

    def _kill_loop(self) -> None:
        self._cut_link(then=self._loop.kill)
        self._loop.wait()
        self._loop = self._start_loop()


if __name__ == "__main__":
    with CollectorClient(sys.argv[1]) as client, open(sys.argv[2], "a", buffering=1) as ends:
        for episode in client.episodes():
            number = uuid.uuid4().int % 2**40
            for step in range(STEPS):
                action = episode.act([number, step])
                episode.reward(action[0])
                time.sleep(0.06)
            episode.end([number, STEPS])
            print(json.dumps([number, episode.version]), file=ends)
