"""A user's program, written against the first release, that touches its whole stable surface. Never edit it."""

import json
import logging
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

import mtsac
from collectors.client import GradientClient

Path("parts_of_mine.py").write_text("""
import gymnasium, numpy as np, torch

class Hold(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Box(0, 4, (1,))

    def __init__(self, goal):
        self.goal = goal

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2), {}

    def step(self, action):
        miss = abs(float(action[0]) - self.goal)
        return self.np_random.uniform(-1, 1, 2), -miss, False, False, {"is_success": miss < 1}

gymnasium.register("Hold-v0", Hold, max_episode_steps=5)

class Net(torch.nn.Module):
    def __init__(self, inputs, outputs, tasks, width):
        super().__init__()
        self.first, self.last = torch.nn.Linear(inputs, width), torch.nn.Linear(width, outputs)
        self.task_shift = torch.nn.Parameter(torch.zeros(tasks, width))

    def forward(self, features, task):
        return self.last((self.first(features) + self.task_shift[task]).relu())
""")

HOLD = "parts_of_mine:Hold-v0"
SETTINGS = {
    "tasks": [{"name": name, "gym": HOLD, "kwargs": {"goal": goal}} for goal, name in enumerate("ab")],
    "seed": 1,
    "algorithm": "sac",
    "metaworld": {"reward_version": "v2", "goals": "varied", "goal_seed": 5, "lean": True},
    "policy": {"action_repeat": 1, "features": "raw", "normalize": True},
    "network": {
        "family": "parts_of_mine:Net", "hidden": [8], "critic_hidden": None, "layer_norm": True, "module_layers": 2,
        "modules": 2, "module_width": 8, "router_hidden": [8], "kwargs": {"width": 8},
    },
    "train": {
        "total_steps": 200, "max_minutes": None, "warmup_steps": 100, "updates_per_step": 0.1, "episode_steps": 50,
        "balance": "success", "guided_share": 0.1, "final_learning_rate": 0.5, "device": "cpu", "compile": False,
        "precision": "float32", "threads": 1, "deterministic": False, "publish_every": 2, "max_debt": 20,
        "save_every_seconds": 60, "init_from": None,
    },
    "sac": {
        "batch_size": 16, "replay_size": 500, "discount": 0.9, "n_step": 2, "actor_learning_rate": 1e-3,
        "critic_learning_rate": 1e-3, "temperature_learning_rate": 1e-3, "initial_temperature": 0.1,
        "target_entropy": -1, "entropy_decline": 0.1, "tau": 0.01, "actor_every": 2, "twin_value": "min",
        "critic_loss": "huber", "max_grad_norm": 1, "reward_scale": 2, "normalize_rewards": True,
        "temperature_weights": True,
    },
    "a3c": {
        "rollout_steps": 8, "discount": 0.9, "gae_lambda": 0.9, "entropy_weight": 0.01, "value_weight": 0.5,
        "reward_scale": 1, "max_grad_norm": 1, "optimizer": "adam", "learning_rate": 1e-3, "max_staleness": 8,
        "pushes_per_step": 1, "combine": "mean",
    },
    "workers": {
        "collectors": 1, "evaluators": 1, "chunk_episodes": 2, "timeout_seconds": 60, "launcher": "local",
        "ray_address": None, "bind": "127.0.0.1", "port": 0, "advertise": None,
    },
    "eval": {
        "every_steps": 100, "episodes": 2, "max_steps": 50, "stop_at_success": False, "final_scores": True,
        "keep_top": 1,
    },
    "log": {"every_seconds": 0.2, "tensorboard": False},
}  # fmt: skip
SHIPPED = """a3c_cartpole a3c_pendulum mt10 mt10_deep mt10_fast_shallow mt10_fixed_shallow mt10_mtmhsac mt10_mtsac
mt10_shallow mt25 mt50 mt50_deep smoke"""
SCORE_KEYS = {"version", "digest", "env_steps", "seconds", "success", "return", "tasks"}
METRIC_KEYS = """env_steps seconds updates version steps_per_second updates_per_second debt policy_lag
policy_lag_updates collectors evaluators eval_backlog skipped_candidates bad_messages task_faults replaced_workers"""


def start(module, *arguments):
    return subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], stdout=subprocess.PIPE, text=True)


def output_of(process, status=0):
    output = process.communicate()[0]
    assert process.returncode == status, (process.args, process.returncode, output)
    return output


def last_row(path):
    return json.loads(Path(path).read_text().splitlines()[-1])


def refused(call):
    try:
        call()
    except mtsac.InputError as error:
        return isinstance(error, mtsac.MtsacError)
    return False


# Python
logging.basicConfig(level="INFO")
config = mtsac.load_config(SETTINGS, {"seed": 2})
assert isinstance(config, mtsac.Config) and config == mtsac.load_config(config, ["seed=2"])
assert (config.seed, config.metaworld.goal_seed, config.train.total_steps) == (2, 5, 200)
assert (config.tasks[1].name, config.tasks[1].gym, config.tasks[1].kwargs) == ("b", HOLD, {"goal": 1})
assert all(mtsac.load_config(source=f"{name}.yaml", overrides=()).tasks for name in SHIPPED.split())
assert issubclass(mtsac.RunError, mtsac.MtsacError) and issubclass(mtsac.Interrupted, mtsac.MtsacError)
assert refused(lambda: mtsac.load_config({"tasks": "MT10", "nothing": 1}))

result = mtsac.run(config=config, run_dir="first")
assert isinstance(result, mtsac.Result) and result == mtsac.run(config, Path("first"))
assert (result.run_dir, result.best_file) == (Path("first"), Path("first/best.safetensors"))
assert (result.official, result.final_file.exists()) == (None, True)
assert 0 <= result.best.success <= 1 and result.best.mean_return < 0 and result.best.tasks["a"].episodes == 2
assert refused(lambda: mtsac.load_policy(result.best_file))
policy = mtsac.load_policy(path=result.best_file, trust_imports=True)
assert isinstance(policy, mtsac.Policy)
assert (policy.tasks, policy.version, policy.digest) == (("a", "b"), result.best.version, result.best.digest)
assert 0 <= policy.episode(task="b")(np.zeros(2))[0] <= 4

# Logs
row, score = last_row("first/metrics.jsonl"), last_row("first/evaluations.jsonl")
assert {*METRIC_KEYS.split(), "engine", "critic_loss", "actor_loss", "q", "entropy", "replay"} <= row.keys()
assert isinstance(row["q"], float) and row["temperature"].keys() == {"a", "b"}
assert {"steps", "episodes", "success", "return"} <= row["tasks"]["a"].keys()
assert score.keys() >= SCORE_KEYS and score["tasks"]["a"].keys() >= {"success", "return", "episodes", "void"}

# Commands on files
Path("theirs.json").write_text(json.dumps({"env_name": "mt10", "net": {"hidden_shapes": [8]}}))
scoring = ["collectors.evaluate", "--checkpoint", "first", "--trust-imports", "--json"]
facts, pair, again, other, *rest = map(output_of, [
    start("mtsac.inspect_checkpoint", "first", "--json"),
    start("mtsac.inspect_checkpoint", result.best_file, result.final_file, "--json"),
    start(*scoring),
    start(*scoring, "--episodes", 3, "--goal-seed", 7, "--full-episodes", "--stock"),
    start("mtsac.export", "first", "out.pt"),
    start("mtsac.report", "first", "--out", "report"),
    start("mtsac.convert", "theirs.json", "ours.yaml", "--heads", "one"),
])  # fmt: skip
facts, pair, again, other = map(json.loads, (facts, pair, again, other))
assert facts.keys() >= SCORE_KEYS | {"scored", "plan", "checks", "policy", "tensors", "config", "packages", "log"}
assert facts["plan"].keys() >= {"episodes", "seed", "max_steps", "stop_at_success", "fixed_goal"}
assert pair.keys() >= {"a", "b", "differences"}
assert again.keys() >= SCORE_KEYS and again["repeats_record"] is True and again["plan"]["seed"] == 5
assert (other["plan"]["seed"], other["tasks"]["a"]["episodes"], other["repeats_record"]) == (7, 3, None)
assert "actor.task_shift" in torch.load("out.pt") and Path("report/report.html").exists()
assert mtsac.load_config("ours.yaml").network.family == "mlp"
output_of(start("mtsac.inspect_checkpoint", "missing"), status=2)

# Outside workers, and a clean stop
outside = ["--set", "workers.collectors=0", "--set", "workers.evaluators=0", "--set", "train.total_steps=1e9"]
trainer = start("mtsac.train", "--config", "first/config.yaml", "--run-dir", "second", "--init-from", "first", *outside)
options = ["--connect", "second", "--patience", 120, "--quiet", "--nice", 1]
workers = [start(f"collectors.{role}", "--name", role, *options) for role in ("collect", "evaluate")]
while not Path("second/best.safetensors").exists():
    assert trainer.poll() is None
    time.sleep(0.1)
for process in (trainer, *workers):
    process.terminate()
    output_of(process, status=128 + signal.SIGTERM)

# An own A3C loop, and then a stock worker
settings = ["--set", "workers.collectors=0", "--set", "train.total_steps=100", "--set", "eval.episodes=1"]
trainer = start("mtsac.train", "--config", "a3c_cartpole.yaml", "--run-dir", "third", *settings)
with GradientClient(run_dir="third", sync="manual") as client:
    assert client.pull() == client.policy.version and client.config.algorithm == "a3c"
    client.policy.model(torch.ones(1, 4), torch.tensor([0])).sum().backward()
    client.push(steps=10, task="CartPole-v1")
    assert not client.finished
output_of(start("collectors.gradients", "--connect", "third"))
output_of(trainer)
assert last_row("third/metrics.jsonl").keys() >= {"learning_rate", "gradient_norm", "pushes"}
print("the whole surface works")
