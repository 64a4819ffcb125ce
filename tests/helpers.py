"""Configs for the toy tasks, and a scratch folder to run commands in."""

import contextvars
import itertools
import json
import logging
import math
import os
import runpy
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import gymnasium
import psutil
import pytest
import torch
from msgspec.structs import replace

import mtsac
from mtsac.acting.model import Model
from mtsac.agents.learner import make_learner, policy_spec
from mtsac.agents.nets import Nets, Noise
from mtsac.cli import common
from mtsac.config.settling import settle
from mtsac.envs.checks import undisturbed
from mtsac.envs.task_set import TaskSet
from mtsac.records.experience import TaskProgress
from mtsac.records.scores import SEED_STRIDE, Outcome, summarise
from mtsac.records.snapshot import take_snapshot
from mtsac.replay import rows
from mtsac.replay.batches import sample
from mtsac.store.checkpoint import Checkpoint, read_checkpoint, with_private_settings, write_checkpoint
from mtsac.store.logs import read_rows
from mtsac.wire.messages import Act

TESTS = Path(__file__).parent
ROOT = TESTS.parent
PATIENCE = 180  # seconds. It ends a test that is stuck, and measures nothing.

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SMALL_FILES = "sh", "-c", 'ulimit -f 8; exec "$@"', "sh"  # before a command, whose files then end at 4 kB


def toy(name, kind="Target", **kwargs):
    return {"name": name, "gym": f"toys:{kind}-v0", "kwargs": kwargs}


# Slowed down, so that it leaves the cores to the other tests.
ENDLESS = {
    "tasks": [toy("left", goal=-0.5, delay=0.003), toy("right", goal=0.5, delay=0.003)],
    "train.total_steps": 10**9,
    "train.compile": False,
    "eval.every_steps": 200,
}


def toy_settings(settings=None):
    settings = settings or {}
    sac = {"train.warmup_steps": 100, "train.updates_per_step": 0.05, "sac.batch_size": 32, "sac.replay_size": 5000}
    # Plain SAC, whose values can be worked out.
    sac |= {"sac.normalize_returns": False, "sac.n_step": 1, "sac.target_entropy": -1.0, "sac.entropy_decline": 0.0}
    sac |= {"train.final_learning_rate": 1.0, "train.noise_hold": 1}
    takes_no_widths = settings.get("network.family") in ("own_parts:Net", "own_parts:Normed", "own_parts:ByName")
    sac |= {} if settings.get("sac.normalize_returns") else {"sac.initial_temperature": 0.1, "sac.objective": "sac"}
    if not takes_no_widths and not _are_all_external(settings.get("tasks", ())):
        sac |= {"network.critic_hidden": None, "train.spare_updates_per_step": 0}
    nested = {f"{section}.{name}" for section in ("sac", "network", "train") for name in settings.get(section, ())}
    sac = {key: value for key, value in sac.items() if key not in nested}
    return {
        "tasks": [toy("left", goal=-0.5), toy("right", goal=0.5)],
        **({} if takes_no_widths else {"network.hidden": [16]}),
        "train.total_steps": 1500,
        "train.device": "cpu",
        "train.threads": 1,
        "train.spare_threads": 0,
        "workers.collectors": 1,
        "workers.evaluators": 1,
        "eval.every_steps": 500,
        "eval.episodes": 2,
        "eval.final_scores": False,
        "log.every_seconds": 0.2,
        "log.tensorboard": False,
        **({} if settings.get("algorithm") == "a3c" else sac),
        **settings,
    }


def _are_all_external(tasks):
    return bool(tasks) and all(isinstance(task, dict) and {"external", "instances"} & task.keys() for task in tasks)


def toy_config(settings=None):
    return mtsac.load_config(toy_settings(settings))


def fresh_snapshot(config, version=0, seed=0):
    spec = policy_spec(*settle(config)[:2])
    return take_snapshot(version, spec, Model(spec, seed).tensors())


def learner_of(settings=None):
    config, spaces, *_ = settle(toy_config(settings))
    learner = make_learner(config, policy_spec(config, spaces))
    learner.schedule([1.0] * len(config.tasks), 0.0)
    return learner


def train(folder, settings, resumed=None):
    """An inline run with one score. Return its last policy, and its learner."""
    made, run = [], resumed or Path(tempfile.mkdtemp(dir=folder))
    with mock.patch("mtsac.service.start.make_learner", lambda *given: made.append(make_learner(*given)) or made[0]):
        mtsac.run(toy_config({"eval.every_steps": 10**9, "eval.episodes": 1} | settings), run, inline=True)
    return mtsac.load_policy(run / "final.safetensors", trust_imports=True), made[0]


def break_bootstrapping(monkeypatch):
    """Make every row terminal, for the tests that show that a learning test can fail."""
    usual = rows.n_step_rows

    def terminal_rows(*arguments):
        found = usual(*arguments)
        found.steps[:, -1] = 0
        return found

    monkeypatch.setattr(rows, "n_step_rows", terminal_rows)


def one_round(learner, change=lambda inputs: None):
    """On made-up rows. Return the state and the report that it gives."""
    with learner.update.dummy_inputs(), torch.random.fork_rng():
        change(learner.engine.inputs)
        torch.manual_seed(0)
        return learner.update(learner.engine.state, learner.engine.inputs)


def nets_of(learner, task, normal=None):
    noise, engine = Noise(torch.zeros(99) if normal is None else normal), learner.engine
    return Nets(learner.assembly, dict(engine.state), engine.inputs, noise, torch.tensor(task), [], {}, [])


def stored_rows(replay, task):
    """Features, action, reward, discount and next features, side by side."""
    size, (numbers, steps, ahead) = (
        replay.sizes[task],
        (replay.tensors[key][task] for key in ("numbers", "steps", "ahead")),
    )
    return torch.cat([numbers[:size], steps[:size], numbers[ahead[:size].long()]], 1).numpy()


def unscaled(replay):
    return replace(replay._spec, acting=replace(replay._spec.acting, normalize=False))


def drawn(replay, sampler, task, uniform):
    replay.refresh([1] * len(replay.rings))
    return sample(replay.tensors, sampler, torch.full_like(uniform, task).long(), 1, uniform, unscaled(replay))


def work(tasks, seed=0, progress=None, most_steps=10**6):
    progress = progress or [TaskProgress(0.0, 10, False)] * (max(tasks) + 1)
    return Act(ticket=1, tasks=tasks, seed=seed, progress=tuple(progress), most_steps=most_steps)


def write_toy_checkpoint(path, config=None, version=7, reward=1.5):
    """Untrained weights with a made-up score, for tests of the format."""
    config = config or toy_config()
    snapshot, tasks = fresh_snapshot(config, version, seed=version), TaskSet(config)
    outcomes = {name: [Outcome(task, 10, reward, None)] for task, name in enumerate(config.task_names)}
    evaluation = summarise(version, snapshot.digest, 0, 0.0, outcomes)
    write_checkpoint(path, Checkpoint(snapshot, evaluation, tasks.selection_plan(), config, {}, origin=tasks.origin))
    return path


def earned_returns(path):
    """What a checkpoint earns in a user's own loop, which shares no code with the evaluators'."""
    checkpoint, policy = with_private_settings(read_checkpoint(path), path), mtsac.load_policy(path, trust_imports=True)
    returns = {}
    for task in checkpoint.config.tasks:
        env, totals = gymnasium.make(task.gym, **task.kwargs), []
        for episode in range(checkpoint.plan.episodes):
            observation, _ = env.reset(seed=(checkpoint.plan.seed * SEED_STRIDE + episode) % 2**31)
            act, total, over = policy.episode(task.name), 0.0, False
            while not over:
                observation, reward, terminated, truncated, _ = env.step(act(observation))
                total, over = total + float(reward), terminated or truncated
            totals.append(total)
        returns[task.name] = math.fsum(totals) / len(totals)
    return returns


def assert_earns_its_score(path):
    recorded = read_checkpoint(path).evaluation
    assert earned_returns(path) == {name: task.mean_return for name, task in recorded.tasks.items()}


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return result


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Output:
    @property
    def output(self):
        return "".join(file.read_text() for file in self._files)

    def json(self):
        return json.loads(self.finish()._files[0].read_text())


@contextmanager
def _printing_to(out, err):
    handler, loggers, usual = (
        common.LogLines(),
        [logging.getLogger(name) for name in ("mtsac", "collectors")],
        (os.dup(1), os.dup(2)),
    )
    with out.open("w") as stdout, err.open("w") as stderr:
        os.dup2(stdout.fileno(), 1)
        os.dup2(stderr.fileno(), 2)
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        with (
            open(1, "w", 1, closefd=False) as stdout,
            open(2, "w", 1, closefd=False) as stderr,
            redirect_stdout(stdout),
            redirect_stderr(stderr),
        ):
            yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        for number, copy in enumerate(usual, 1):
            os.dup2(copy, number)
            os.close(copy)


class Call(Output):
    """A command, run to its end in this process, which saves the seconds that imports take."""

    def __init__(self, module, arguments, stem):
        self._files = stem.with_suffix(".out"), stem.with_suffix(".err")
        words = mock.patch("sys.argv", [module, *map(str, arguments)])
        in_this_process = mock.patch.object(common, "main", lambda command: command())
        with words, in_this_process, chdir(stem.parent), undisturbed(), _printing_to(*self._files):
            try:
                self.status = contextvars.Context().run(
                    common.status_of, lambda: runpy.run_module(module, run_name="__main__")
                )
            except SystemExit as request:
                self.status = request.code

    def finish(self, status=0):
        assert self.status == status, self.output
        return self


class Command(Output, subprocess.Popen):
    def __init__(self, arguments, stem, env):
        self._files = stem.with_suffix(".out"), stem.with_suffix(".err")
        paths = os.pathsep.join(map(str, (ROOT, TESTS)))
        with self._files[0].open("wb") as out, self._files[1].open("wb") as err:
            environment = {**os.environ, "PYTHONPATH": paths, **env}
            super().__init__(list(map(str, arguments)), stdout=out, stderr=err, cwd=stem.parent, env=environment)

    def finish(self, status=0, seconds=PATIENCE):
        assert self.wait(seconds) == status, self.output
        return self

    def wait_until(self, condition, seconds=PATIENCE):
        """As long as this process lives."""

        def check():
            ended = self.poll() is not None
            result = condition()
            assert result or not ended, self.output
            return result

        return wait_until(check, seconds)

    def wait_for(self, text, seconds=PATIENCE):
        self.wait_until(lambda: text in self.output, seconds)

    def workers(self, role="", command="collectors."):
        found = []
        for child in psutil.Process(self.pid).children():
            with suppress(psutil.Error):
                if command + role in " ".join(child.cmdline()):
                    found.append(child)
        return found


class Lab:
    """A scratch folder, a run folder in it, and the processes that a test starts there."""

    def __init__(self, folder):
        self.folder, self.run = folder, folder / "run"
        self.best, self.final = self.run / "best.safetensors", self.run / "final.safetensors"
        self._started, self._numbers = [], itertools.count()

    def start(self, *arguments, **env):
        self._started.append(Command(arguments, self.folder / f"process-{len(self._started)}", env))
        return self._started[-1]

    def python(self, module, *arguments, prefix=(), preamble=None, **env):
        """`preamble` is code to run first, in that process."""
        patched = ["-c", f"{preamble}\nimport runpy; runpy.run_module('{module}', run_name='__main__')"]
        return self.start(*prefix, sys.executable, *(patched if preamble else ["-m", module]), *arguments, **env)

    def call(self, module, *arguments):
        return Call(module, arguments, self.folder / f"call-{next(self._numbers)}")

    def config_file(self, settings=None):
        config = self.folder / f"config-{next(self._numbers)}.json"
        config.write_text(json.dumps(toy_settings(settings)))
        return config

    def train(self, settings=None, *arguments, run=None, **options):
        arguments = "--config", self.config_file(settings), "--run-dir", run or self.run, *arguments
        return self.python("mtsac.train", *arguments, **options)

    def inline(self, settings=None, *arguments, run=None):
        arguments = "--config", self.config_file(settings), "--run-dir", run or self.run, *arguments
        return self.call("mtsac.train", "--inline", *arguments)

    def worker(self, role, *arguments, connect=None, **options):
        return self.python(f"collectors.{role}", "--connect", connect or self.run, *arguments, **options)

    def evaluations(self):
        return read_rows(self.run / "evaluations.jsonl")

    def metrics(self):
        return read_rows(self.run / "metrics.jsonl")

    def latest(self, key):
        return rows[-1][key] if (rows := self.metrics()) else 0

    def wait_for_progress(self, trainer, steps=200):
        """Until the run has collected so many more steps, and scored another version."""
        goal, scored = self.latest("env_steps") + steps, len(self.evaluations())
        trainer.wait_until(lambda: self.latest("env_steps") >= goal and len(self.evaluations()) > scored)

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
            print(f"--- {' '.join(process.args)}\n{process.output[-4000:]}")  # shown if the test failed
