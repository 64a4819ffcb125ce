"""A user's program that touches what the second release added to the stable surface. Never edit it."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import minari
import numpy as np
import onnxruntime

import mtsac

Path("method_of_mine.py").write_text("""
import json
import gymnasium, numpy as np, torch
import mtsac

class Hold(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Box(0, 4, (1,))

    def __init__(self, goal):
        self.goal = goal

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype("f"), {}

    def step(self, action):
        miss = abs(float(action[0]) - self.goal)
        return self.np_random.uniform(-1, 1, 2).astype("f"), -miss, False, False, {"success": miss < 1, "miss": miss}

class Holds(mtsac.Suite):
    tasks, packages, official_episodes = ("a", "b"), ("gymnasium",), 3

    def make(self, name, gap=1.0):
        return gymnasium.wrappers.TimeLimit(Hold(gap * self.tasks.index(name)), 5)

    @classmethod
    def defaults(cls, given):
        return {"sac.discount": 0.5 if given.get("sac.n_step") == 2 else 0.6}

class Losses(mtsac.Objective):
    def __init__(self, outputs):
        assert (self.tasks, self.features, self.actions, self.settings.critics) == (2, 2, 1, 3)
        self.critic_outputs, self.calls = outputs, torch.zeros(())

    def q_value(self, outputs):
        return outputs.mean(-1)

    def target(self, nets, batch):
        action, log_probability = nets.act(batch.next_features, batch.task)
        value = self.pool(nets.q(batch.next_features, action, batch.task, target=True))
        return batch.reward + batch.discount * (value - nets.temperature[batch.task] * log_probability)

    def critic_loss(self, nets, batch):
        self.calls = self.calls + 1
        self.log("calls", self.calls)
        outputs = nets.critics(batch.features, batch.action, batch.task)
        return (outputs - batch.target[:, None]).square().sum((0, 2))

    def actor_loss(self, nets, batch):
        mean, log_deviation = nets.policy(batch.features, batch.task)
        return super().actor_loss(nets, batch) + nets.progress * (mean * log_deviation).square().sum(-1)

class Rule(mtsac.GradientRule):
    needs_positive_losses = True

    def __init__(self, rate):
        self.rate, self.factors, self.direction = rate, torch.ones(self.tasks), torch.zeros(self.weights)

    def weigh(self, losses):
        return self.factors

    def combine(self, gradients, losses):
        self.direction = self.direction.lerp(gradients.mean(0), self.rate)
        return self.direction

    def review(self, before, after):
        self.log("gain", before - after)

class Net(torch.nn.Module):
    takes_settings, shared_with_critics = ("hidden", "layer_norm"), ("task_shift",)
    vectorisable = True

    def __init__(self, inputs, outputs, tasks, hidden, layer_norm, penalty):
        super().__init__()
        self.first, self.last = torch.nn.Linear(inputs, hidden[0]), torch.nn.Linear(hidden[0], outputs)
        self.task_shift, self.penalty = torch.nn.Parameter(torch.zeros(tasks, hidden[0])), penalty

    def prepare_for_tasks(self, task_names):
        open("prepared", "w").write(" ".join(task_names))

    def forward(self, features, task):
        units = (self.first(features) + self.task_shift[task]).relu()
        mtsac.log("units", units)
        return self.last(units), self.penalty * units.square().mean(-1)

    def admit_tasks(self, losses):
        return losses < 1e9

    def revise_shared(self, shared, admitted):
        return {"task_shift": shared["task_shift"].clamp(-1, 1)}

class Notes(mtsac.Sink):
    def __init__(self, name):
        self.name, self.notes = name, {}

    def open(self, config, folder, resumed_at):
        self.path, self.notes["opened"] = folder / self.name, [config.seed, resumed_at]

    def write(self, step, values):
        self.notes |= values

    def finish(self, scores):
        self.notes |= scores

    def close(self):
        self.path.write_text(json.dumps(self.notes))
""")

LIMIT = {"class": "gymnasium.wrappers:TimeLimit", "kwargs": {"max_episode_steps": 4}}
SMALL = {
    "network.hidden": [8], "network.critic_hidden": [8], "sac.batch_size": 16, "sac.replay_size": 500,
    "train.total_steps": 200, "train.warmup_steps": 100, "train.updates_per_step": 0.1, "train.compile": False,
    "eval.every_steps": 100, "eval.episodes": 2, "log.tensorboard": False,
}  # fmt: skip
SETTINGS = SMALL | {
    "tasks": [{
        "suite": "method_of_mine:Holds", "kwargs": {"gap": 2}, "wrappers": [LIMIT], "return_range": [-16, 0],
        "success_at": "last",
    }],
    "seed": 1,
    "network.family": "method_of_mine:Net", "network.kwargs": {"penalty": 0.1},
    "network.critic_family": "method_of_mine:Net", "network.critic_kwargs": {"penalty": 0.2},
    "train.stop_at": None, "train.spare_updates_per_step": 0, "train.pushed_share": 0.2, "train.noise_hold": 2,
    "train.init_critics": False, "train.init_tasks": {}, "train.actor_freeze_updates": None,
    "sac.n_step": 2, "sac.normalize_returns": True, "sac.success_weight": 5, "sac.rescale_extremes": True,
    "sac.hindsight": 0, "sac.critics": 3, "sac.objective": "method_of_mine:Losses",
    "sac.objective_kwargs": {"outputs": 2}, "sac.gradient_rule": "method_of_mine:Rule",
    "sac.gradient_rule_kwargs": {"rate": 0.5}, "sac.gradient_rule_for": "critics",
    "workers.turn_steps": 100, "eval.score_all": True,
    "log.label": "Mine", "log.sinks": {"method_of_mine:Notes": {"name": "notes.json"}}, "log.info": ["miss"],
}  # fmt: skip
METHODS = {
    "separate": {"network.family": "separate"},
    "paco": {"network.family": "paco", "network.kwargs": {"sets": 2, "loss_limit": 100}},
    "moore": {"network.family": "moore", "network.kwargs": {"experts": 2}},
    "care": {"network.family": "care", "network.kwargs": {"encoders": 2, "width": 2, "contexts": "contexts.json"}},
    "film": {"network.family": "film", "network.kwargs": {"encoder": [4]}},
    "pcgrad": {"sac.gradient_rule": "pcgrad"},
    "cagrad": {"sac.gradient_rule": "cagrad", "sac.gradient_rule_kwargs": {"c": 0.5}},
    "famo": {"sac.gradient_rule": "famo", "sac.gradient_rule_kwargs": {"learning_rate": 0.01, "decay": 0.001}},
}


def command(*arguments):
    process = subprocess.run([sys.executable, "-m", "mtsac", *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    assert process.returncode == 0, (arguments, process.returncode, process.stdout)
    return process.stdout


def last_row(path):
    return json.loads(Path(path).read_text().splitlines()[-1])


def sheet(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


# Configs
assert all(mtsac.load_config(f"{name}.yaml").tasks for name in ("dmc10", "fetch", "locomotion", "mt10_standard"))
assert mtsac.load_config({"tasks": "MT10", "metaworld.protocol": "standard"}).policy.action_repeat == 1
assert len(mtsac.load_config({"tasks": "DMC10"}).tasks) == 10
assert mtsac.load_config({"tasks": [{"dmc": "walker-walk"}]}).tasks[0].name == "walker-walk"

# Own parts
config, seen = mtsac.load_config(SETTINGS), []
assert config.sac.discount == 0.5
result = mtsac.run(config, "first", inline=True, on_score=seen.append)
assert result.best in seen and result.official.tasks["b"].episodes == result.unseen.tasks["b"].episodes == 3
assert Path("prepared").read_text() == "a b"
row, notes = last_row("first/metrics.jsonl"), json.loads(Path("first/notes.json").read_text())
assert {"calls", "critic_gain", "actor_units", "critic_auxiliary_loss", "dropped_steps"} <= row.keys()
assert {"void", "cut", "stuck_seconds", "critic_loss", "q", "entropy"} <= row["tasks"]["a"].keys()
assert row["tasks"]["a"]["info"]["miss"] > 0
assert notes["opened"] == [1, 0] and {"train/q", "eval/success", "last/official/success"} <= notes.keys()

transfer = {"train.init_from": "first", "train.init_critics": True, "train.init_tasks": {"a": "b"}}
endless = mtsac.load_config(SETTINGS | transfer | {"train.total_steps": 10**9, "train.actor_freeze_updates": 2})
assert mtsac.run(endless, "second", inline=True, on_score=lambda score: True).final_file.exists()

# The built-in methods
Path("contexts.json").write_text(json.dumps({"a": [1, 0, 2], "b": [0, 1, 2]}))
plain = SMALL | {"tasks": [{"suite": "method_of_mine:Holds"}]}
for name, method in METHODS.items():
    mtsac.run(mtsac.load_config(plain | method), name, inline=True)
    assert last_row(f"{name}/metrics.jsonl")["updates"] > 0
assert "tasks_reset" in last_row("paco/metrics.jsonl")
assert "critic_largest_task_weight" in last_row("famo/metrics.jsonl")
assert {"actor_conflicts", "critic_conflicts"} <= last_row("pcgrad/metrics.jsonl").keys()

# Using a policy
policy = mtsac.load_policy("first", trust_imports=True)
observations = np.array([[0.5, -0.5], [0.1, 0.2]], "f")
actions = policy.batch(["a", "b"])(observations, [True, True])
assert np.allclose(actions[1], policy.episode("b")(observations[1]), atol=1e-4)
assert not np.allclose(actions, policy.batch(["a", "b"], stochastic=True, seed=0)(observations))

trusted = ["--checkpoint", "first", "--trust-imports"]
assert json.loads(command("evaluate", *trusted, "--json", "--strict", "--task", "b"))["tasks"].keys() == {"b"}
command("record", *trusted, "--episodes", 2, "--noise", 0.1, "--seed", 3, "--task", "a", "--out", "data")
os.environ["MINARI_DATASETS_PATH"] = "data"
(dataset,) = minari.list_local_datasets()
assert minari.load_dataset(dataset).storage.metadata["policy_digest"] == policy.digest

command("export", "paco", "paco.onnx")
session = onnxruntime.InferenceSession(Path("paco.onnx").read_bytes())
facts = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
assert facts.keys() >= {"observation_shapes", "observation_structures", "action_shapes", "action_repeat", "version"}
assert (facts["tasks"], facts["digest"]) == (["a", "b"], json.loads(command("inspect", "paco", "--json"))["digest"])
(exported,) = session.run(["action"], {"observation": observations, "task": np.array([0, 1])})
assert np.allclose(exported, mtsac.load_policy("paco", trust_imports=True).batch(["a", "b"])(observations), atol=1e-3)

# Commands
assert command("--version").split() == ["mtsac", mtsac.__version__]
command("train", "--run-dir", "paco", "--inline", "--set", "train.total_steps=300")
assert last_row("paco/metrics.jsonl")["env_steps"] == 300

Path("plain.json").write_text(json.dumps(plain))
Path("variants.yaml").write_text("Wide: {network.hidden: [16]}")
grid = ["--variants", "variants.yaml", "--vary", "sac.n_step=1,2", "--seeds", 4, "--set", "eval.episodes=1"]
place = ["--on", "local", "--cpus-per-run", 1, "--parallel", 2]
command("sweep", "--config", "plain.json", *grid, *place, "--out", "grid")
assert len({row["group"] for row in sheet("grid/report/summary.csv")}) == 2
command("report", "first", "famo", "--label", "famo=Theirs", "--at-steps", 100, "--out", "report")
assert {row["group"] for row in sheet("report/summary.csv")} == {"Mine", "Theirs"}
print("the whole surface works")
