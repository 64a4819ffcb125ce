"""The manual, held to the product. Its examples run on an installed wheel, outside the checkout."""

import itertools
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

import mtsac
import settings_tables
from helpers import ROOT, write_toy_checkpoint
from mtsac.agents.off_policy import OWN_KEYS
from mtsac.config.loading import shipped_configs
from mtsac.store.logs import METRIC_KEYS, read_rows

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    ignored = shutil.ignore_patterns(".*", "runs", "build", "tests", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", ignore=ignored)
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", source], check=True)
    return folder / "site"


def blocks(page, language):
    return re.findall(rf"(?ms)^```(?:{language})\n(.*?)^```", page.read_text())


def run_page(lab, name, installed):
    page = ROOT / "docs" / name
    for block in blocks(page, "python|yaml"):
        (lab.folder / block.split()[1]).write_text(block)
    script = "\n".join(["python -c 'import mtsac; print(mtsac.__file__)'", *blocks(page, "sh")])
    path = f"{installed}/bin:{Path(sys.executable).parent}:/usr/bin:/bin"
    output = lab.start("bash", "-ec", script, PATH=path, PYTHONPATH=str(installed)).finish(seconds=900).output
    assert str(installed) in output
    return output


@pytest.mark.slow
def test_everyday_use(lab, installed):
    output = run_page(lab, "getting-started.md", installed)
    assert "matched by name: 1" in output
    assert "This repeats the recorded score exactly" in output
    assert (lab.folder / "report" / "report.html").exists()
    for task in ("reach-v3", "drawer-close-v3"):
        clip = imageio_ffmpeg.read_frames(str(lab.folder / "clips" / f"{task}.mp4"))
        assert next(clip)["size"] == (160, 120)
        first, *_, last = (np.frombuffer(frame, np.uint8).astype(float) for frame in clip)
        assert first.std() > 10  # a picture
        assert np.abs(first - last).mean() > 0.2  # that moves

    row, glossary = (
        read_rows(lab.folder / "runs" / "first" / "metrics.jsonl")[-1],
        ROOT / "docs" / "reference" / "metrics.md",
    )
    assert [key for key in [*row, *row["tasks"]["reach-v3"]] if f"{key}`" not in glossary.read_text()] == []
    assert {*row, "loops"} == METRIC_KEYS | OWN_KEYS  # which parts may not log


@pytest.mark.slow
def test_own_parts_tasks_and_loops(lab, installed):
    page = ROOT / "docs" / "guides" / "own-methods.md"
    assert max(block.count("\n") for block in blocks(page, "python")) < 30
    output = run_page(lab, page, installed)
    assert "the update is compiled" in output
    assert "This repeats the recorded score exactly" in output
    lab.run = lab.folder / "runs" / "mine"
    assert (lab.evaluations()[-1]["success"], lab.latest("engine")) == (1, "compiled")
    assert {"action_size", "actor_largest_gate", "actor_auxiliary_loss", "critic_norm_spread"} <= lab.metrics()[
        -1
    ].keys()
    assert lab.latest("tasks")["left"]["info"]["distance"] < 0.5
    with pytest.raises(mtsac.InputError, match="needs to import mixture"):
        mtsac.load_policy(lab.run)

    row, glossary = (
        read_rows(lab.folder / "runs" / "own-loop" / "metrics.jsonl")[-1],
        ROOT / "docs" / "reference" / "metrics.md",
    )
    assert row["pushes"]["applied"] == row["updates"] > 10
    assert [key for key in [*row, *row["pushes"]] if f"{key}`" not in glossary.read_text()] == []


@pytest.mark.slow
def test_own_algorithms_and_optimisers(lab, installed):
    page = ROOT / "docs" / "guides" / "own-algorithms.md"
    assert max(block.count("\n") for block in blocks(page, "python")) < 60
    (lab.folder / "sliding.py").write_text(blocks(page.with_name("own-methods.md"), "python")[0])
    assert "resuming from 1,000 steps" in run_page(lab, page, installed)
    for name, engine in (("crossq", "compiled"), ("resets", "eager")):
        lab.run = lab.folder / "runs" / name
        assert (lab.latest("engine"), lab.latest("env_steps")) == (engine, 2000)
        assert lab.evaluations()[-1]["return"] > -3  # standing still has -16


@pytest.mark.slow
def test_the_tutorial(lab, installed):
    output = run_page(lab, "guides/compare-methods.md", installed)
    assert all(
        rf"{method} & \raggedright selected success, fast protocol & \raggedright 2 & " in output
        for method in ("MT-SAC", "Multi-head", "Ours")
    )
    assert read_rows(lab.folder / "runs/idea/Ours/seed-1/metrics.jsonl")[-1]["critic_largest_weight"] > 1


@pytest.mark.slow
def test_tuning_with_optuna_prunes(lab, installed):
    assert "'PRUNED'" in run_page(lab, "guides/experiments.md", installed)
    steps = [read_rows(path)[-1]["env_steps"] for path in lab.folder.glob("runs/tune/*/metrics.jsonl")]
    assert min(steps) < max(steps) == 1600


def test_missing_opengl_gives_advice(lab):
    path = write_toy_checkpoint(lab.folder / "file", mtsac.load_config({"tasks": ["reach-v3"]}))
    command = lab.python("collectors.evaluate", "--checkpoint", path, "--video", "clips", MUJOCO_GL="none")
    assert "apt install libegl1" in command.finish(1).output


def test_every_documented_command_has_its_options_and_settings(lab):
    commands = [
        shlex.split(line, comments=True)
        for page in PAGES
        for line in re.findall(
            r"python -m ((?:mtsac|collectors|benchmarks)\.[a-z_]+[^`\n]*)", page.read_text().replace("\\\n", "")
        )
    ]
    helps = {module: lab.call(module, "--help").finish().output for module in {words[0] for words in commands}}
    assert len(helps) >= 16
    for module, *words in commands:
        assert {word for word in words if word.startswith("--")} <= set(re.findall(r"--[\w-]+", helps[module])), module
        mtsac.load_config("mt10.yaml", [setting for word, setting in itertools.pairwise(words) if word == "--set"])


def test_the_configuration_page_is_that_of_the_settings():
    assert settings_tables.PAGE.read_text() == settings_tables.page(), "run: python tests/settings_tables.py"
    assert [name for name in shipped_configs() if f"`{name}`" not in settings_tables.page()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
