"""Checks the manual against the product. Its programs run on an installed copy of mtsac, outside the checkout."""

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
from mtsac.__main__ import COMMANDS
from mtsac.agents.off_policy import OWN_KEYS
from mtsac.config.loading import shipped_configs
from mtsac.settings import keys
from mtsac.store.logs import METRIC_KEYS, read_rows

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
SWINGS_UP = -500  # a return on Pendulum, where random actions earn about -1,200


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


def files_of(page):
    """Return the files that a page tells its reader to save: the blocks whose first line is a file's name."""
    names = ((re.match(r"# (\w+\.(?:py|yaml))\n", block), block) for block in blocks(page, "python|yaml"))
    return {name[1]: block for name, block in names if name}


def run_page(lab, name, installed):
    """Save the page's files in an empty folder, run its `sh` blocks there in order, and return what they print."""
    page = ROOT / "docs" / name
    for file, text in files_of(page).items():
        (lab.folder / file).write_text(text)
    script = "\n".join(["python -c 'import mtsac; print(mtsac.__file__)'", *blocks(page, "sh")])
    path = f"{installed}/bin:{Path(sys.executable).parent}:/usr/bin:/bin"
    output = lab.start("bash", "-ec", script, PATH=path, PYTHONPATH=str(installed)).finish(seconds=900).output
    assert str(installed) in output
    return output


def scores(lab, run):
    return read_rows(lab.folder / "runs" / run / "evaluations.jsonl")


def best(lab, run, key):
    return max(score[key] for score in scores(lab, run))


def last_metrics(lab, run):
    return read_rows(lab.folder / "runs" / run / "metrics.jsonl")[-1]


def printed_number(output, label):
    return float(re.search(rf"{label}: (-?[\d.]+)", output)[1])


def undocumented(metric_keys):
    page = (ROOT / "docs" / "reference" / "metrics.md").read_text()
    return [key for key in metric_keys if f"{key}`" not in page]


@pytest.mark.slow
def test_getting_started_trains_resumes_and_repeats_its_score(lab, installed):
    output = run_page(lab, "getting-started.md", installed)
    assert "resuming from 12,000 steps" in output
    assert "This repeats the recorded score exactly" in output
    assert (lab.folder / "report" / "report.html").exists()
    for task in ("reach-v3", "drawer-close-v3"):
        clip = imageio_ffmpeg.read_frames(str(lab.folder / "clips" / f"{task}.mp4"))
        assert next(clip)["size"] == (160, 120)
        first, *_, last = (np.frombuffer(frame, np.uint8).astype(float) for frame in clip)
        assert first.std() > 10  # a picture
        assert np.abs(first - last).mean() > 0.2  # that moves

    row = last_metrics(lab, "first")
    assert undocumented([*row, *row["tasks"]["reach-v3"]]) == []
    assert {*row, "loops", "validation_error"} == METRIC_KEYS | OWN_KEYS  # the keys that plug-ins may not log


@pytest.mark.slow
def test_the_own_task_guide_learns_its_tasks(lab, installed):
    output = run_page(lab, "guides/own-task.md", installed)
    assert [best(lab, run, "success") for run in ("slide", "both", "suite")] == [1, 1, 1]
    assert printed_number(output, "distance to the goal") < 0.1
    assert last_metrics(lab, "both")["tasks"]["left"]["info"]["distance"] > 0
    assert "the policy observes (3, 1)" in output
    assert re.search(r"official .*\(40 episodes", output)


@pytest.mark.slow
def test_the_stable_baselines3_guide_swings_up(lab, installed):
    assert printed_number(run_page(lab, "guides/from-stable-baselines3.md", installed), "\nreturn") > -400


@pytest.mark.slow
def test_the_guide_to_findings_shows_its_finding(lab, installed):
    assert run_page(lab, "guides/not-learning.md", installed).count("Set 'policy.history: 4'") == 2


@pytest.mark.slow
def test_the_policy_guide_acts_alike_in_python_and_onnx(lab, installed):
    output = run_page(lab, "guides/using-a-policy.md", installed)
    in_python = printed_number(output, "return in Python")
    assert in_python > SWINGS_UP
    assert printed_number(output, "return in ONNX") == pytest.approx(in_python, abs=2)
    assert lab.call("mtsac.inspect_checkpoint", "data", "--json").finish().output.count('"episodes": 5') == 1
    assert "matched by name: 1" in output
    assert best(lab, "heavy", "return") > SWINGS_UP


@pytest.mark.slow
def test_the_demonstrations_guide_learns_from_a_sparse_reward(lab, installed):
    assert "10 demonstrations of 80 steps" in run_page(lab, "guides/demonstrations.md", installed)
    assert best(lab, "dock", "success") >= 0.9


@pytest.mark.slow
def test_the_cameras_guide_learns_from_images_alone(lab, installed):
    run_page(lab, "guides/cameras.md", installed)
    black = np.zeros((32, 32, 3), np.uint8)
    for run in ("pixels", "student"):
        assert best(lab, run, "success") >= 0.8
        assert mtsac.load_policy(lab.folder / "runs" / run).episode("centre")({"camera": black}).shape == (2,)


@pytest.mark.slow
def test_the_base_policy_guide_improves_on_its_script(lab, installed):
    assert "combined action" in run_page(lab, "guides/base-policy.md", installed)
    assert 0.2 < scores(lab, "cart")[0]["success"] < 0.7
    assert best(lab, "cart", "success") >= 0.9


@pytest.mark.slow
def test_the_robot_guide_learns_in_its_own_loop(lab, installed):
    assert "10 demonstrations from its loop" in run_page(lab, "guides/robots.md", installed)
    assert best(lab, "dock", "success") >= 0.7


@pytest.mark.slow
def test_the_episodes_guide_mends_a_run_and_gives_its_episodes_a_new_reward(lab, installed):
    output = run_page(lab, "guides/episodes.md", installed)
    assert "successful demonstrations: 5" in output
    given = lab.call("mtsac", "inspect", "runs/cart", "--json").json()["given"]
    assert [(entry["kind"], entry["episodes"]) for entry in given] == [("loop", 6), ("edits", 2)]
    rows = lab.call("mtsac", "episodes", "runs/cart", "--json").json()
    assert last_metrics(lab, "cart")["replay"] == sum(row["steps"] for row in rows if not row["dropped"])
    assert next(imageio_ffmpeg.read_frames(str(lab.folder / "clips" / "episode-4.mp4")))["fps"] == 10
    assert last_metrics(lab, "dense")["q"] < 0


@pytest.mark.slow
def test_the_offline_guide_goes_from_a_lerobot_folder_to_a_policy(lab, installed):
    output = run_page(lab, "guides/offline.md", installed)
    assert "marked unscored" in output
    assert printed_number(output, "distance to the target") < 0.1


@pytest.mark.slow
def test_the_batched_simulator_guide_learns(lab, installed):
    run_page(lab, "guides/batched-simulators.md", installed)
    assert best(lab, "batch", "return") > SWINGS_UP


@pytest.mark.slow
def test_the_sequence_guide_learns_one_task_after_the_other(lab, installed):
    assert "forgetting" in run_page(lab, "guides/task-sequences.md", installed)
    success_at = {score["env_steps"]: score["success"] for score in scores(lab, "sequence")}
    assert success_at == {1500: 0.5, 3000: 1}
    assert list(scores(lab, "sequence")[-1]["held_out"]) == ["far-right"]


@pytest.mark.slow
def test_the_own_methods_guide_compiles_its_plug_ins_and_learns(lab, installed):
    output = run_page(lab, "guides/own-methods.md", installed)
    assert "This repeats the recorded score exactly" in output
    assert last_metrics(lab, "gentle")["action_size"] > 0
    assert best(lab, "gentle", "return") > SWINGS_UP

    row = last_metrics(lab, "all")
    assert row["engine"] == "compiled"
    assert {"actor_largest_gate", "actor_auxiliary_loss", "critic_norm_spread"} <= row.keys()
    assert best(lab, "all", "return") > SWINGS_UP
    assert scores(lab, "bold")
    with pytest.raises(mtsac.InputError, match="needs to import mixture"):
        mtsac.load_policy(lab.folder / "runs" / "all")


@pytest.mark.slow
def test_the_own_algorithms_guide_learns_with_each_algorithm(lab, installed):
    output = run_page(lab, "guides/own-algorithms.md", installed)
    assert "resetting after 500 updates" in output
    assert "resuming from 1,000 steps" in output
    for run, engine in (("resets", "eager"), ("crossq", "compiled"), ("recent", "eager")):
        row = last_metrics(lab, run)
        assert (row["engine"], row["env_steps"]) == (engine, 2000)
        assert scores(lab, run)[-1]["return"] > -3  # standing still earns -16


@pytest.mark.slow
def test_the_comparison_guide_ends_with_a_table_of_its_methods(lab, installed):
    run_page(lab, "guides/experiments.md", installed)
    table = (lab.folder / "runs/idea/report/summary.tex").read_text()
    for method in ("SAC", "Ours"):
        assert re.search(rf"{method} & \\raggedright selected return & \\raggedright 2 & ", table)
        assert best(lab, f"idea/{method}/seed-1", "return") > SWINGS_UP
    assert last_metrics(lab, "idea/Ours/seed-1")["critic_largest_weight"] > 1


@pytest.mark.slow
def test_the_tuning_guide_prunes_a_trial(lab, installed):
    assert "'PRUNED'" in run_page(lab, "guides/tuning.md", installed)
    steps = [read_rows(path)[-1]["env_steps"] for path in lab.folder.glob("runs/tune/*/metrics.jsonl")]
    assert min(steps) < max(steps) == 1600


@pytest.mark.slow
def test_the_logging_guide_gives_its_sink_every_score(lab, installed):
    run_page(lab, "guides/logging.md", installed)
    written = np.loadtxt(lab.folder / "runs" / "watched" / "scores.csv", delimiter=",")
    assert len(written) >= 3
    assert written.tolist() == [[score["env_steps"], score["return"]] for score in scores(lab, "watched")]


@pytest.mark.slow
def test_the_scaling_guide_trains_with_workers_that_are_started_by_hand(lab, installed):
    assert "collectors: 0, evaluators: 0" in run_page(lab, "guides/scaling.md", installed)
    assert best(lab, "spread", "return") > SWINGS_UP


@pytest.mark.slow
def test_the_a3c_guide_learns_and_applies_the_gradients_of_its_own_loop(lab, installed):
    run_page(lab, "guides/a3c.md", installed)
    assert best(lab, "cartpole", "return") > 60  # random actions earn 22
    row = last_metrics(lab, "own-loop")
    assert row["pushes"]["applied"] == row["updates"] > 10
    assert undocumented([*row, *row["pushes"]]) == []


@pytest.mark.slow
def test_the_soft_module_guide_gives_a_config_that_loads(lab, installed):
    assert "dropped  general_setting.min_pool" in run_page(lab, "guides/soft-module.md", installed)
    config = mtsac.load_config(lab.folder / "mine.yaml")
    assert (len(config.tasks), config.network.family, config.sac.batch_size) == (10, "soft_modules", 1280)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_each_guide_opens_with_a_program_that_a_test_runs(page):
    first_section = page.read_text().split("\n## ")[1]
    assert "```sh" in first_section
    assert f'run_page(lab, "guides/{page.name}"' in Path(__file__).read_text()


def test_missing_opengl_gives_advice(lab):
    path = write_toy_checkpoint(lab.folder / "file", mtsac.load_config({"tasks": ["reach-v3"]}))
    command = lab.python("collectors.evaluate", "--checkpoint", path, "--video", "clips", MUJOCO_GL="none")
    assert "apt install libegl1" in command.finish(1).output


def documented_commands():
    """Yield the module and the arguments of each `mtsac COMMAND` and `python -m MODULE` in the manual."""
    subcommands = "|".join(COMMANDS)
    command = rf"(?:mtsac ({subcommands})\b|python -m ((?:mtsac|collectors|benchmarks)\.[a-z_]+))([^`\n]*)"
    for page in PAGES:
        code = re.findall(r"(?s)```.*?```|`[^`]+`", page.read_text().replace("\\\n", ""))
        for subcommand, module, arguments in re.findall(command, "\n".join(code)):
            yield COMMANDS.get(subcommand, module), shlex.split(arguments, comments=True)


def test_every_documented_command_has_its_options_and_settings(lab):
    commands = list(documented_commands())
    assert {module for module, _ in commands} >= set(COMMANDS.values())
    options_of = {module: options_in_help(lab, module) for module in {module for module, _ in commands}}
    for module, words in commands:
        assert {word for word in words if word.startswith("--")} <= options_of[module], (module, words)
        overrides = [value for option, value in itertools.pairwise(words) if option == "--set"]
        assert [override for override in overrides if not names_a_setting(override)] == []
        config = dict(itertools.pairwise(words)).get("--config")
        if config in shipped_configs():
            mtsac.load_config(config, overrides)


def options_in_help(lab, module):
    subcommands = [name for name in COMMANDS if COMMANDS[name] == module]
    command = lab.call("mtsac", *subcommands, "--help") if subcommands else lab.call(module, "--help")
    return set(re.findall(r"--[\w-]+", command.finish().output))


def names_a_setting(override):
    """Return whether the key of `KEY=VALUE` is a setting, reaches into one, or is the manual's placeholder."""
    key = override.partition("=")[0]
    return key == "KEY" or any(f"{key}.".startswith(f"{setting}.") for setting in keys.TYPES)


def test_the_configuration_page_is_that_of_the_settings():
    assert settings_tables.PAGE.read_text() == settings_tables.page(), "run: python tests/settings_tables.py"
    assert [name for name in shipped_configs() if f"`{name}`" not in settings_tables.page()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            prose = re.sub(r"(?ms)^```.*?^```", "", target.read_text())  # a comment in a program is no heading
            headings = re.findall(r"(?m)^#+ (.*)", prose)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], file
