"""Time each command and public call that users wait for, once on a small input and once on a large one.

Each is timed in a new process, from its start to its end. Making the inputs takes a minute, and 2 GB of disk.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import mtsac
from benchmarks import measuring, reading
from benchmarks.trainer_process import TrainerProcess, assignments
from benchmarks.update import fill_replay
from mtsac.agents.off_policy import OffPolicy
from mtsac.settings import keys
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.resume import ResumeStates
from mtsac.store.run_folder import RunFolder

SMALL = {"tasks": [{"gym": "Pendulum-v1"}], "train": {"total_steps": 2000}, "eval": {"every_steps": 400}}
SHORT_MT50 = {"train.total_steps": 20_000, "train.warmup_steps": 10_000, "eval.episodes": 1, "eval.final_scores": False}
LOGGED_ROWS = 720  # as many as two hours of training leave in metrics.jsonl
RUNS = 3, 100
EPISODES = 10, 1000


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        inputs = arguments.inputs or Path(scratch, "inputs")
        if not inputs.exists():
            _make_inputs(inputs)
        small, large = (dict(_waits(inputs / size, Path(scratch, size))) for size in ("small", "large"))
    return {name: {"small": small[name], "large": large[name]} for name in small}


def _waits(inputs: Path, scratch: Path) -> Iterator[tuple[str, float]]:
    run, sweep, dataset = inputs / "run", inputs / "sweep", inputs / "dataset"
    scratch.mkdir()
    commands: dict[str, list[Any]] = {
        "config": ["--config", run / "config.yaml"],
        "inspect": [run],
        "evaluate": ["--checkpoint", run],
        "export": [run, scratch / "policy.onnx"],
        "report": [sweep, "--out", scratch / "report"],
        "episodes": [dataset],
    }
    for name, words in commands.items():
        yield f"mtsac {name}", measuring.seconds_of(sys.executable, "-m", "mtsac", name, *words)
    calls = {
        "load_policy": f"mtsac.load_policy({str(run)!r})",
        "read_episodes": f"[*mtsac.read_episodes({str(dataset)!r})]",
    }
    for name, call in calls.items():
        yield f"mtsac.{name}", measuring.seconds_of(sys.executable, "-c", f"import mtsac; {call}")
    yield "starting a run", _seconds_until_steps(run / "config.yaml", scratch / "new")
    yield "resuming a run", _seconds_until_steps(run / "config.yaml", shutil.copytree(run, scratch / "resumed"))


def _seconds_until_steps(config: Path, folder: Path) -> float:
    """Return how long a trainer takes until it has its first new steps."""
    settings = {"train.total_steps": 10**8, "log.every_seconds": 0.05, "train.compile": False}
    steps = record.trained.env_steps if (record := RunFolder(folder).record()) and record.trained else 0
    with closing(TrainerProcess(str(config), folder, assignments(settings))) as run:
        run.wait_until(lambda: _last_steps(run.folder.metrics) > steps, every=0.05)
        return round(run.age, 2)


def _last_steps(metrics: Path) -> int:
    """Read only the last whole row, so that watching a run takes none of its time."""
    lines = metrics.read_bytes().rsplit(b"\n", 2) if metrics.exists() else []
    return json.loads(lines[-2])["env_steps"] if len(lines) > 1 else 0


def _make_inputs(inputs: Path) -> None:
    configs = mtsac.load_config(SMALL), mtsac.load_config("mt50.yaml", SHORT_MT50)
    for size, config, runs, episodes in zip(("small", "large"), configs, RUNS, EPISODES, strict=True):
        measuring.tell(f"making the {size} inputs")
        folder = RunFolder(mtsac.run(config, inputs / size / "run").run_dir)
        if size == "large":
            _make_long(folder)
        (inputs / size / "dataset").mkdir()
        reading.write_dataset("lerobot-v2", inputs / size / "dataset", episodes)
        for number in range(runs):
            settings = {"seed": number // 4, "sac.tau": 0.01 * (1 + number % 4), "train.compile": False}
            mtsac.run(
                mtsac.load_config(SMALL, settings | {"train.warmup_steps": 1980}),
                inputs / size / "sweep" / f"run-{number}",
                inline=True,
            )


def _make_long(folder: RunFolder) -> None:
    """Give a short run the full replay and the long log of one that has trained for hours."""
    last = read_checkpoint(folder.final)
    learner = OffPolicy(keys.amended(last.config, {"train.compile": False}), last.snapshot.spec)
    states = ResumeStates(folder.resume)
    values = states.restore(lambda _, arrays: learner.restore(arrays), last.config)
    fill_replay(learner, last.config, last.snapshot.spec)
    states.save(values, learner.state())
    folder.metrics.write_text(folder.metrics.read_text().splitlines(keepends=True)[-1] * LOGGED_ROWS)


if __name__ == "__main__":
    parser = measuring.parser("waits", __doc__)
    parser.add_argument("--inputs", type=Path, metavar="DIR", help="keep the inputs here, or use those that are here")
    measuring.main(parser, measure)
