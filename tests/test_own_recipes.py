"""A recipe file of the user's own, and `mtsac config`, which says where each value comes from."""

import json
import re
import shutil
import sys

import pytest

import mtsac
from helpers import toy, toy_settings
from mtsac.config.loading import resolved_yaml
from mtsac.config.recipe_files import FOLDER, SHIPPED
from mtsac.config.settling import settle
from mtsac.reporting.groups import group_runs
from mtsac.reporting.runs import read_runs
from mtsac.settings import keys
from mtsac.settings.experiment import essentials
from mtsac.store.checkpoint import read_checkpoint
from mtsac.sweeping.freezing import SETTINGS, freeze
from mtsac.sweeping.trials import plan_trials

TASKS = {"tasks": [toy("a", max_episode_steps=1000)]}
SHORT = {"recipe": "mine.yaml", "train.total_steps": 150}


@pytest.fixture
def recipe(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    (file := lab.folder / "mine.yaml").write_text("# Mine.\nsac:\n  tau: 0.3\n  discount: 0.8\n")
    return file


@pytest.fixture
def config_command(lab, monkeypatch):
    """Return a function that runs `mtsac config` in this process."""
    monkeypatch.setattr(sys, "path", list(sys.path))  # the command adds the current folder
    return lambda *arguments: lab.call("mtsac", "config", *arguments)


def test_an_own_recipe_overrides_the_shipped_one_and_the_config_overrides_both(recipe):
    sac = settle(mtsac.load_config(TASKS | {"recipe": recipe, "sac.tau": 0.4})).config.sac
    assert (sac.tau, sac.discount, sac.n_step) == (0.4, 0.8, 3)
    assert mtsac.load_config({"tasks": "MT10", "recipe": recipe}).policy.action_repeat == 4


def test_an_own_recipe_may_name_its_base_and_computed_defaults_follow_its_values(recipe):
    recipe.write_text("recipe: dmc\npolicy.action_repeat: 4")
    config = settle(mtsac.load_config(TASKS | {"recipe": recipe, "train.total_steps": 10**7})).config
    assert (config.sac.n_step, config.sac.discount, config.train.updates_per_step) == (5, 0.98, 0.025)


def test_an_override_inside_a_recipes_mapping_keeps_the_other_entries(recipe):
    recipe.write_text("sac.objective: categorical\nsac.objective_kwargs: {atoms: 5, limit: 3}")
    config = mtsac.load_config(TASKS | {"recipe": recipe})
    assert mtsac.load_config(config, ["sac.objective_kwargs.atoms=9"]).sac.objective_kwargs == {"atoms": 9, "limit": 3}
    assert mtsac.load_config(config, ["sac.objective_kwargs={atoms: 9}"]).sac.objective_kwargs == {"atoms": 9}


@pytest.mark.parametrize("name", SHIPPED)
def test_a_copy_of_a_shipped_recipe_gives_what_its_name_gives(recipe, name):
    shutil.copy(FOLDER / f"{name}.yaml", recipe)
    base = {"tasks": "MT10"} if name == "metaworld" else TASKS | {"algorithm": "a3c" if name == "a3c" else "sac"}
    base |= {"train.total_steps": 10**6, "eval.every_steps": 1000}
    copied, named = (keys.flatten(mtsac.load_config(base | {"recipe": source})) for source in (recipe, name))
    assert copied | {"recipe": name} == named


def test_a_recipe_is_found_beside_the_config_that_names_it(recipe):
    (folder := recipe.parent / "elsewhere").mkdir()
    (folder / "run.yaml").write_text("tasks: MT10\nrecipe: mine.yaml")
    assert mtsac.load_config(folder / "run.yaml").sac.tau == 0.3
    (folder / "mine.yaml").write_text("sac.tau: 0.5")
    assert mtsac.load_config(folder / "run.yaml").sac.tau == 0.5
    assert mtsac.load_config(folder / "run.yaml", ["recipe=mine.yaml"]).sac.tau == 0.3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sac:\n  n_step: 3\n  tua: 0.1", "mine.yaml:3: unknown key 'sac.tua'. Did you mean 'sac.tau'?"),
        ("\nsac.n_step: many", "mine.yaml:2: 'sac.n_step' must be a whole number"),
        ("sac.tau: 0.1\ntasks: MT10", "mine.yaml:2: a recipe cannot set 'tasks'"),
        ("recipe: mine.yaml", "mine.yaml:1: a recipe can build only on a shipped recipe"),
        ("\n\ntrain.updates_per_step: 0", "mine.yaml:3: 'train.updates_per_step' is 0"),
        ("# Nothing yet.", "mine.yaml: the recipe is empty"),
        (None, "config: 'recipe' is 'mine.yaml', which is neither a file nor a shipped recipe"),
    ],
)
def test_a_mistake_is_refused_with_its_place(recipe, text, message):
    recipe.unlink()
    if text:
        recipe.write_text(text)
    with pytest.raises(mtsac.InputError) as refusal:
        mtsac.load_config(TASKS | {"recipe": "mine.yaml"})
    assert str(refusal.value).startswith(message)


def test_a_resumed_run_keeps_its_values_whatever_becomes_of_the_file(lab, recipe):
    lab.inline(SHORT).finish()
    recipe.write_text("sac.tau: 0.9")
    assert "sac.tau=0.3" in lab.inline(SHORT | {"train.total_steps": 200}).finish().output
    recipe.unlink()
    lab.inline(SHORT | {"train.total_steps": 250}).finish()
    lab.call("mtsac.train", "--inline", "--run-dir", lab.run, "--set", "train.total_steps=300").finish()
    mtsac.run(mtsac.load_config(lab.run / "config.yaml", {"train.total_steps": 350}), lab.run, inline=True)
    last = read_checkpoint(lab.final)
    assert (last.snapshot.env_steps, last.config.sac.tau, last.config.recipe.settings["sac.tau"]) == (350, 0.3, 0.3)
    assert "began with the recipe 'mine.yaml'" in lab.inline({"recipe": "dmc"}).finish(2).output


def test_a_run_resumes_without_the_private_file_that_holds_its_recipes_folder(lab, recipe):
    lab.inline(SHORT | {"recipe": str(recipe)}).finish()
    (lab.run / "resume" / "private.json").unlink()
    lab.call("mtsac.train", "--inline", "--run-dir", lab.run, "--set", "train.total_steps=200").finish()
    assert lab.latest("env_steps") == 200


def test_a_sweep_stores_the_recipes_content_and_refuses_to_continue_with_other_content(lab, recipe):
    def prepare(seed):
        trials = plan_trials("settings.json", [seed], [], None, [], lab.folder / "sweep")
        freeze(trials, lab.folder / "sweep")
        return trials[0].folder

    (lab.folder / "settings.json").write_text(json.dumps(toy_settings(SHORT)))
    folder = prepare(1)
    recipe.write_text("sac: {tau: 0.3, discount: 0.7}")
    result = mtsac.run(mtsac.load_config(folder / SETTINGS), folder, inline=True)
    assert read_checkpoint(result.final_file).config.sac.discount == 0.8
    with pytest.raises(mtsac.InputError, match="its 'recipe' is mine"):
        prepare(2)


def test_a_report_pools_runs_only_if_their_recipes_have_the_same_content(lab, recipe):
    for seed, steps in enumerate((2, 2, 3)):  # the config overrides this, so the runs' values are the same
        recipe.write_text(f"sac.n_step: {steps}")
        mtsac.run(mtsac.load_config(toy_settings(SHORT | {"seed": seed})), lab.folder / f"runs/{seed}", inline=True)
    groups = group_runs(read_runs([lab.folder / "runs"]))
    assert [[run.config.seed for run in group.runs] for group in groups] == [[0, 1], [2]]


def test_neither_a_recipes_folder_nor_its_secrets_are_shared(lab, recipe):
    recipe.write_text("sac.objective_kwargs: {api_key: hunter2}")
    by_name, by_path = (mtsac.load_config(TASKS | {"recipe": path}) for path in ("mine.yaml", recipe))
    assert essentials(by_name) == essentials(by_path)
    assert "hunter2" not in resolved_yaml(by_path)
    assert str(lab.folder) not in resolved_yaml(by_path)


def test_the_config_command_prints_what_a_run_gets_and_where_each_value_is_from(lab, recipe, config_command):
    recipe.write_text("sac.tau: 0.3")
    lines = "tasks: [{gym: Pendulum-v1}]", "recipe: mine.yaml", "algorithm: td3", "train:", "  total_steps: 20"
    (lab.folder / "run.yaml").write_text("\n".join(lines))
    arguments = "--config", "run.yaml", "--set", "eval.episodes=0"
    printed = config_command(*arguments, "--json").json()
    expected = {
        "recipe": ("mine.yaml", "run.yaml:2"),
        "train.total_steps": (20, "run.yaml:5"),
        "eval.episodes": (0, "--set eval.episodes=0"),
        "sac.tau": (0.3, "recipe mine.yaml"),
        "sac.n_step": (2, "recipe general"),
        "sac.twin_value": ("min", "algorithm td3"),
        "sac.discount": (0.975, "the tasks' time limits and the action repeat"),
        "sac.critics": (2, "default"),
    }
    assert {key: (printed[key]["value"], printed[key]["source"]) for key in expected} == expected
    lab.call("mtsac.train", *arguments, "--inline", "--run-dir", lab.run).finish()
    trained = json.loads(json.dumps(keys.flatten(read_checkpoint(lab.final).config)))
    assert {key: setting["value"] for key, setting in printed.items()} == trained | {"recipe": "mine.yaml"}
    assert re.search(r"(?m)^sac.n_step +2 +recipe general$", config_command(*arguments).finish().output)


def test_the_config_command_starts_no_hardware(lab, config_command):
    task = toy("arm", "Hardware", diary=str(lab.folder / "diary")) | {"instances": 1}
    (lab.folder / "arm.json").write_text(json.dumps({"tasks": [task]}))
    assert config_command("--config", "arm.json", "--json").json()["recipe"]["value"] == "external"
    assert not (lab.folder / "diary").exists()
