"""The documented install for a robot's computer is small, has no torch, and runs a camera policy."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import mtsac
from helpers import ROOT, fresh_snapshot, toy_config
from loops import OWN, started
from mtsac.acting.policy import Policy

OBSERVATION = {"joints": {"shape": [2]}, "wrist": {"shape": [40, 56, 3], "dtype": "uint8"}}
ACTION = {"move": {"shape": [2], "low": -1, "high": 1}, "grip": {"choices": 2}}
TASKS = [{"name": "arm", "external": {"observation": OBSERVATION, "action": ACTION, "max_steps": 3}}]
LOOP = """
import importlib.util, numpy as np, mtsac
from collectors.client import CollectorClient

seen = {"joints": [1, 2], "wrist": np.full((40, 56, 3), 200, np.uint8)}
with CollectorClient("run") as client:
    for episode in client.episodes(demonstrations=1):
        episode.act(seen)
        episode.end(seen, success=True)
print("moves", *mtsac.load_policy("run").episode()(seen)["move"], "torch", importlib.util.find_spec("torch"))
"""


def test_the_default_encoder_acts_in_numpy_as_it_does_in_torch():
    policy = Policy(fresh_snapshot(toy_config(OWN | {"tasks": TASKS})))
    inputs = np.random.default_rng(0).random((3, policy.spec.inputs.size), np.float32)
    assert "model" not in vars(policy)
    np.testing.assert_allclose(policy.outputs(inputs, [0] * 3), policy.model.in_numpy(inputs, [0] * 3), atol=1e-6)


@pytest.mark.slow
def test_the_robots_install_is_under_100_mb_and_runs_a_camera_policy(lab):
    (command,) = re.findall(r"(?m)^pip (install --no-deps .*)$", (ROOT / "docs/guides/robots.md").read_text())
    ignored = shutil.ignore_patterns(".*", "runs", "build", "tests", "*.egg-info", "__pycache__")
    clone, python = shutil.copytree(ROOT, lab.folder / "clone", ignore=ignored), lab.folder / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", lab.folder / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", python, *command.split()]
    subprocess.run(pip, cwd=clone, check=True)
    installed = sum(file.stat().st_size for file in lab.folder.glob("venv/lib/**/*") if file.is_file())
    assert 50e6 < installed < 100e6

    trainer = started(lab, OWN | {"tasks": TASKS, "train.total_steps": 3})
    words = lab.start(python, "-c", LOOP, PYTHONPATH="").finish().output.split()
    trainer.finish()
    seen = {"joints": [1, 2], "wrist": np.full((40, 56, 3), 200, np.uint8)}
    assert list(map(float, words[1:3])) == pytest.approx(mtsac.load_policy(lab.run).episode()(seen)["move"], abs=1e-6)
    assert words[3:5] == ["torch", "None"]

    command = lab.start(python.with_name("mtsac"), "inspect", "run", PYTHONPATH="").finish(2)
    assert "on the trainer's computer" in command.output

    started(lab, OWN | {"tasks": TASKS, "network.family": "separate"}, run=lab.folder / "other")
    refused = lab.start(python, "-c", LOOP.replace('"run"', '"other"'), PYTHONPATH="").finish(1)
    assert "only the default networks act without torch" in refused.output
