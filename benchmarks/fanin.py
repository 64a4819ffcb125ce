"""Measure how many collectors one trainer can serve.

Simulated collectors speak the real, encrypted protocol to an mt50.yaml trainer that has one core.

intake: the collectors send as fast as the trainer accepts. The learner updates just enough to make new versions.

serving: the collectors send at a real collector's pace. A learner that always has work is timed with and without them.
"""

import argparse
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

import mtsac
from benchmarks import measuring
from benchmarks.trainer_process import TrainerProcess, assignments
from collectors.collector import Collector
from mtsac.acting.model import Model
from mtsac.acting.policy import Policy
from mtsac.agents.learner import policy_spec
from mtsac.cli import common
from mtsac.config.settling import settle
from mtsac.envs.pool import EnvPool
from mtsac.records.experience import Transitions
from mtsac.records.snapshot import take_snapshot
from mtsac.service.pacing import Balance
from mtsac.wire.client import Client
from mtsac.wire.messages import Act, Ask, Poll

CONFIG = "mt50.yaml"
ALONE = {
    "workers": {"collectors": 0, "evaluators": 0},
    "train": {"total_steps": 10**15, "max_minutes": None, "warmup_steps": 0, "max_debt": 10**15, "compile": True},
    "train.device": "cpu",
    "train.save_every_seconds": 10**6,
    "eval.every_steps": 10**15,
    "log": {"every_seconds": 1, "tensorboard": False},
}
INTAKE = ALONE | {"train.updates_per_step": 1e-4}  # a new version every 200,000 steps


class SimulatedCollectors:
    """Threads that send the same real chunk again and again, labelled with the tasks that the trainer asks for."""

    def __init__(self, run_dir: Path, sample: Transitions) -> None:
        self.sent: Counter[str] = Counter()
        self._run_dir = run_dir
        self._sample = sample

    @contextmanager
    def sending(self, collectors: int, seconds_per_chunk: float) -> Iterator[None]:
        """Keep this many collectors sending for the duration of the block."""
        stop = threading.Event()
        joined = threading.Barrier(collectors + 1)
        threads = [
            threading.Thread(target=self._send, args=(index / collectors, seconds_per_chunk, joined, stop), daemon=True)
            for index in range(collectors)
        ]
        for thread in threads:
            thread.start()
        joined.wait(120)
        time.sleep(2 + seconds_per_chunk)
        yield
        stop.set()
        for thread in threads:
            thread.join()

    def _send(self, offset: float, period: float, joined: threading.Barrier, stop: threading.Event) -> None:
        """Send a chunk every `period` seconds. `offset` is the share of a period by which this thread starts late."""
        with closing(Client(self._run_dir, "collect")) as client:
            client.join()
            joined.wait()
            body: Ask = Poll()
            due = time.monotonic() + offset * period
            while not stop.wait(max(due - time.monotonic(), 0)):
                due = due + period
                held = client.snapshot
                work = client.ask(body)
                self.sent.update(answers=1, snapshots=client.snapshot is not held)
                body = self._chunk(work, client) if isinstance(work, Act) else Poll()

    def _chunk(self, work: Act, client: Client) -> Transitions:
        sample = self._sample
        tasks = work.tasks
        assert client.snapshot and sample.trajectories
        return Transitions(
            version=client.snapshot.version,
            ticket=work.ticket,
            step_counts=tuple(replace(count, task=task) for count, task in zip(sample.step_counts, tasks, strict=True)),
            outcomes=tuple(replace(outcome, task=task) for outcome, task in zip(sample.outcomes, tasks, strict=True)),
            trajectories=replace(sample.trajectories, tasks=tasks),
        )


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        seconds = arguments.seconds
        sample, seconds_per_chunk = _real_chunk()
        figures: dict[str, Any] = {"real_collector_steps_per_second": round(sample.steps / seconds_per_chunk)}
        with _trainer(scratch / "intake", INTAKE, sample) as (run, crowd):
            figures["intake"] = {
                f"{number} collectors": _intake(run, crowd, number, seconds) for number in arguments.collectors
            }
        with _trainer(scratch / "serving", ALONE | {"train.updates_per_step": 10}, sample) as (run, crowd):
            figures["serving"] = {
                f"{number} collectors": _serving(run, crowd, number, seconds, seconds_per_chunk, arguments.rounds)
                for number in arguments.collectors
            }
    return figures


def _real_chunk() -> tuple[Transitions, float]:
    """Return a real chunk from an untrained policy, and the median time that a collector takes for a chunk."""
    measuring.tell("timing a real collector")
    config, spaces, *_ = settle(mtsac.load_config(CONFIG))
    spec = policy_spec(config, spaces)
    balance = Balance(len(config.tasks), by_success=False)
    times = []
    policy = Policy(take_snapshot(0, spec, Model(spec).tensors()))
    collect = Collector(config, EnvPool(config), lambda: None)
    for seed in range(40):
        began = time.perf_counter()
        chunk = collect(Act(0, balance.draw(config.workers.chunk_episodes), seed, balance.progress(), 10**9), policy)
        times.append(time.perf_counter() - began)
    return chunk, statistics.median(times[20:])


@contextmanager
def _trainer(
    run_dir: Path, settings: dict[str, Any], sample: Transitions
) -> Iterator[tuple[TrainerProcess, SimulatedCollectors]]:
    with measuring.on_core(0):
        run = TrainerProcess(CONFIG, run_dir, assignments(settings))
    with closing(run), measuring.on_core(1):
        run.wait_until(lambda: run.latest("engine") == "compiled")
        crowd = SimulatedCollectors(run_dir, sample)
        with crowd.sending(16, 0):  # fill replay first: until it is full, each chunk takes new memory
            run.wait_until(lambda: _replay_is_full(run))
        yield run, crowd


def _replay_is_full(run: TrainerProcess) -> bool:
    config = mtsac.load_config(CONFIG)
    return bool(run.latest("replay") == len(config.tasks) * config.sac.replay_size)


def _rate(run: TrainerProcess, key: str, seconds: float) -> float:
    """Return by how much a metric grows in a second, measured over the next `seconds`."""
    skipped = len(run.rows())
    time.sleep(seconds)
    run.wait_until(lambda: len(run.rows()) > skipped + 1)
    first, *_, last = run.rows()[skipped:]
    return float((last[key] - first[key]) / (last["seconds"] - first["seconds"]))


def _intake(run: TrainerProcess, crowd: SimulatedCollectors, collectors: int, seconds: float) -> dict[str, Any]:
    measuring.tell(f"intake from {collectors}")
    with crowd.sending(collectors, 0):
        crowd.sent.clear()
        rates = []
        megabytes = []
        for _ in range(3):
            rates.append(_rate(run, "env_steps", seconds))
            megabytes.append(round(run.process.memory_info().rss / 1e6))
    return {
        "transitions_per_second": round(statistics.median(rates) / mtsac.load_config(CONFIG).policy.action_repeat),
        "answers_with_weights": round(crowd.sent["snapshots"] / crowd.sent["answers"], 2),
        "trainer_megabytes_over_time": megabytes,
        "bad_messages": run.latest("bad_messages"),
    }


def _serving(
    run: TrainerProcess,
    crowd: SimulatedCollectors,
    collectors: int,
    seconds: float,
    seconds_per_chunk: float,
    rounds: int,
) -> dict[str, Any]:
    measuring.tell(f"serving {collectors}")
    rates: dict[str, list[float]] = {"serving": [], "alone": []}
    lags = []
    steps = []
    for _ in range(rounds):
        with crowd.sending(collectors, seconds_per_chunk):
            rates["serving"].append(_rate(run, "updates", seconds))
            lags += [row["policy_lag_updates"] or 0 for row in run.rows()[-3:]]
            steps += [row["steps_per_second"] for row in run.rows()[-3:]]
        rates["alone"].append(_rate(run, "updates", seconds))
    return {
        "updates_per_second": measuring.medians(rates),
        "share_taken": round(1 - (measuring.ratio(rates, "serving", "alone") or 0), 3),
        "steps_per_second": round(np.mean(steps)),
        "policy_lag_updates": round(np.mean(lags)),
    }


if __name__ == "__main__":
    parser = measuring.parser("fanin", __doc__, rounds=3)
    parser.add_argument("--collectors", type=common.positive_int, nargs="+", default=[1, 16, 64, 256], metavar="N")
    parser.add_argument("--seconds", type=common.positive_int, default=4, help="the length of each measurement")
    measuring.main(parser, measure)
