"""Upgrades what earlier releases stored to today's format, in memory, at the moment when it is read.

Each reader calls one function here with the plain values of a file: `migrate_record` for run.json,
`migrate_checkpoint` for a checkpoint, `migrate_state` for a resume state. What comes back is in today's format, so no
other module needs to know which format a file had. Nothing here writes to disk.

A new setting gets the value under which the old run behaves as it did, whatever the setting's default is.
"""

import hashlib
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mtsac.errors import InputError
from mtsac.extensions import code
from mtsac.records.scores import SEED_STRIDE, Evaluation
from mtsac.settings import removed
from mtsac.settings.schema import Config

FORMAT = 4  # of checkpoints, run folders and resume states
Plain = dict[str, Any]  # decoded JSON

_FORMAT_2_HASH_LENGTH = 16


def check_format(path: Path, stored_format: object) -> None:
    """Refuse a file that has no format number, or that a later release wrote."""
    if type(stored_format) is not int or stored_format < 1:
        raise ValueError("it has no format number")
    if stored_format > FORMAT:
        raise InputError(
            f"{path} has format {stored_format}, newer than this mtsac's {FORMAT}. Upgrade mtsac to open it."
        )


# Configs and policy specs


def migrate_config(config: Plain, stored_format: int) -> None:
    """Give a stored config the settings that were added after its format, and take out the removed ones."""
    if stored_format < 2:
        for task in config["tasks"]:
            task["suite"] = "gymnasium" if task["gym"] else "metaworld"
        config["network"] |= {"critic_family": None, "critic_kwargs": None}
        config["train"] |= {"actor_freeze_updates": 2000, "pushed_share": 0.0, "noise_hold": 1.0}
        config["train"] |= {"spare_updates_per_step": 0.0}
        config["sac"] |= {"critics": 2, "objective": "sac", "gradient_rule": "mean"}
        config["sac"] |= {"normalize_returns": False, "success_weight": 1.0}
    if stored_format < 3:
        for task in config["tasks"]:
            task |= {"success_at": task.get("success_at", "any"), "unwrap": [], "keeps_state": False}
        config |= {"algorithm_kwargs": {}, "demonstrations": []}
        config["network"]["encoder"] = None
        _migrate_network(config["network"])
        if config["sac"]["gradient_rule"] == "cagrad":
            config["sac"]["gradient_rule_kwargs"] = {"c": 0.9} | config["sac"]["gradient_rule_kwargs"]
    if stored_format < 4:
        config["recipe"] = _unnamed_recipe(config)
        removed.upgrade_sections(config)


def _unnamed_recipe(config: Plain) -> str:
    """Name the recipe that a run had before recipes had names."""
    if config["algorithm"] == "a3c":
        return "a3c"
    suites = {"external" if task.get("instances") else task["suite"] for task in config["tasks"]}
    return suites.pop() if suites in ({"metaworld"}, {"dmc"}, {"external"}) else "general"


def migrated_spec(spec: Plain) -> Plain:
    """Return a policy's spec in today's format. The spec's stored text never changes, because the digest covers it."""
    if spec.get("format", 2) < 3:
        _migrate_network(spec["network"])
        spec["head"] = "tanh_gaussian" if spec.pop("squashed", True) else "gaussian"
        spec.pop("acts_in_numpy", None)
    if spec.get("format", 2) < 4:
        removed.upgrade_network(spec["network"])
    return spec | {"format": FORMAT}


def _migrate_network(network: Plain) -> None:
    """Give CARE and FiLM networks the shapes that they had before format 3.

    Both sent the critics' action through their encoders. FiLM's encoder was shallower, and had no task context.
    """
    old_kwargs: dict[str, Plain] = {"care": {"actions": 0}, "film": {"actions": 0, "context": 0, "encoder": [50, 50]}}
    network["kwargs"] = old_kwargs.get(network["family"], {}) | network["kwargs"]

    critic_kwargs = network.get("critic_kwargs")
    critic_family = network.get("critic_family") or network["family"]
    critics_have_own_settings = network.get("critic_family") or critic_kwargs is not None
    if critic_family in old_kwargs and critics_have_own_settings:
        network["critic_kwargs"] = old_kwargs[critic_family] | (critic_kwargs or {})


# Checkpoints, run.json and scores


def migrate_checkpoint(checkpoint: Plain, stored_format: int, run_folder: Path) -> None:
    """Upgrade the record in a checkpoint's header. `run_folder` is the folder that the file lies in."""
    migrate_config(checkpoint["config"], stored_format)
    if stored_format < 2:
        for scored in (checkpoint, *checkpoint["checks"].values()):
            scored["plan"]["seed_bits"] = 32
        checkpoint["origin"] = {"packages": _packages_in_use(checkpoint)}
    if checkpoint["evaluation"]:
        migrate_evaluation(checkpoint["evaluation"], checkpoint["config"], stored_format)
    _migrate_origin(checkpoint, stored_format, run_folder)


def migrate_record(record: Plain, run_folder: Path, best_has_void_episodes: Callable[[], bool]) -> None:
    """Upgrade the contents of run.json. The callable is used only if an old format's scores may be stale."""
    stored_format = record.pop("format")
    migrate_config(record["config"], stored_format)
    if stored_format < 2:
        record["trained"] = record["finished"]
        record["saved_at_start"] = False
        if record["trained"]:  # format 1 ran the official and unseen scores only on Meta-World
            record["trained"]["has_final_scores"] = _suites_of(record["config"]) == {"metaworld"}
    if stored_format < 3:
        record["defaulted"] = None
        record["stale_scores"] = best_has_void_episodes()  # such episodes counted differently in a mean return
    if stored_format < 4 and record.get("defaulted"):  # kwargs that now hold the user's sizes are not a default
        filled = {f"network.{name}" for name in ("kwargs", "critic_kwargs") if record["config"]["network"][name]}
        record["defaulted"] = [key for key in record["defaulted"] if key not in filled]
    _migrate_origin(record, stored_format, run_folder)


def migrate_log(rows: list[Plain], record: Plain) -> None:
    """Upgrade the rows of evaluations.jsonl. They have the format of `record`, which is run.json as it is stored."""
    for row in rows:
        migrate_evaluation(row, record["config"], record["format"])


def migrate_evaluation(evaluation: Plain, config: Plain, stored_format: int) -> None:
    """Count repeated episodes, which format 1 did not do. At a fixed goal, every episode repeats the first."""
    if stored_format < 2 and config["metaworld"]["goals"] == "fixed" and "metaworld" in _suites_of(config):
        for task in evaluation["tasks"].values():
            if task["episodes"] > 1:
                task["repeated"] = task["episodes"] - 1


def migrated_last_scores(last: dict[str, Evaluation], best: dict[str, Evaluation]) -> dict[str, Evaluation]:
    """Return all scores of a run's last version.

    Where the last version was also the best, format 1 stored its official and unseen scores in the best file alone.
    """
    is_same_version = bool(last) and last.get("selected") == best.get("selected")
    return best | last if is_same_version else last


def _suites_of(config: Plain) -> set[str]:
    """Return the suites of a config of format 1, which knew only these two."""
    return {"gymnasium" if task["gym"] else "metaworld" for task in config["tasks"]}


def _packages_in_use(checkpoint: Plain) -> dict[str, str]:
    """Pick the packages that the tasks need. Format 1 listed all packages, without saying which ones mattered."""
    needed_by = {"gymnasium": {"gymnasium"}, "metaworld": {"metaworld", "mujoco"}}
    in_use = {"mtsac"}.union(*(needed_by[suite] for suite in _suites_of(checkpoint["config"])))
    return {name: version for name, version in checkpoint["packages"].items() if name in in_use}


def _migrate_origin(record: Plain, stored_format: int, run_folder: Path) -> None:
    """Upgrade the `origin` of a checkpoint or of run.json."""
    origin = record.get("origin", {})
    # Format 3 did not record where demonstrations start, and `mtsac record` could play the unseen score's starts.
    if stored_format < 4 and any(given["kind"] == "files" for given in origin.get("given", ())):
        seed = record["config"]["metaworld"]["goal_seed"]
        origin["demonstrated_seeds"] = [(seed + SEED_STRIDE) % 2**32]
    # A hash of format 2 is known by its length, because format 3 copied such hashes when it resumed a run.
    for module, stored_hash in origin.get("code", {}).items():
        if len(stored_hash) == _FORMAT_2_HASH_LENGTH:
            origin["code"][module] = _migrated_code_hash(module, stored_hash, run_folder)


def _migrated_code_hash(module: str, old_hash: str, run_folder: Path) -> str:
    """Return today's hash of the code that had `old_hash`, which also covered comments and blank lines.

    That code is looked for among the user's modules, and then in the run's copy of them. If it is in neither place, the
    old hash stays. It equals no hash of today, so the module counts as changed.
    """
    for copy in ({}, code.read_copy(run_folder / code.FOLDER)):
        with code.pinned(copy):
            sources = repr(sorted(code.read_sources(module).items()))
            if hashlib.sha256(sources.encode()).hexdigest().startswith(old_hash):
                return code.code_hash(module)
    return old_hash


# Resume states


def migrate_state(values: Plain, arrays: Mapping[str, Any], stored_format: int, config: Config) -> Mapping[str, Any]:
    """Upgrade a resume state: change `values` in place, and return the arrays."""
    if stored_format < 3:
        arrays = _migrate_state_to_3(values, arrays, stored_format, config)
    if stored_format < 4:
        values["training"]["first_versions"] = {}
        rings = [name.removesuffix("solved") for name in arrays if re.fullmatch(r"replay\.\d+\.solved", name)]
        nothing_pinned = {f"{ring}pinned": np.zeros_like(arrays[f"{ring}solved"]) for ring in rings}
        arrays = ChainMap(nothing_pinned, arrays)  # type: ignore[arg-type]
    return arrays


def _migrate_state_to_3(
    values: Plain, arrays: Mapping[str, Any], stored_format: int, config: Config
) -> Mapping[str, Any]:
    values["round"] = []  # work that collectors held at the save is handed out again
    values["training"] |= {"goal_rules": [], "recordings": 0}
    old = dict(arrays)
    if "critics" not in old:  # the arrays of A3C have not changed
        return old

    task_count = len(old["added"])
    state = {name: array for name, array in old.items() if not name.startswith("replay.")}
    state |= {"diverged": np.zeros((), np.int64), "critics.target": old["targets"]}
    state.setdefault("largest_return", np.zeros(task_count))
    for name, old_name in (("actor", "actor"), ("critics", "critics"), ("temperature", "log_temperature")):
        weights, mean, square = old[old_name]  # one array held the weights and Adam's two moments
        state[f"{name}.weights"] = weights
        state[f"{name}.optimizer.mean"] = mean
        state[f"{name}.optimizer.square"] = square
        state[f"{name}.optimizer.decay"] = old["decay"][0 if name == "critics" else 1]

    feature_size = old["feature_sums"].shape[1]
    for task in range(task_count):
        columns = _migrated_ring(old, task, feature_size)
        state |= {f"replay.{task}.{name}": array for name, array in columns.items()}
    return state | _migrated_statistics(old, stored_format, config)


def _migrated_ring(old: Plain, task: int, feature_size: int) -> Plain:
    """Split a task's replay rows into columns. An old row was its features, its step and its next features."""
    rows = old[f"replay.{task}"]
    all_false = np.zeros(len(rows), bool)
    no_pixels = np.zeros((len(rows), 0), np.uint8)
    # Format 1 did not say which rows came from successful episodes.
    solved = np.unpackbits(old["solved"][task], count=len(rows)) > 0 if "solved" in old else all_false
    return {
        "numbers": rows[:, :feature_size],
        "last_numbers": rows[::-1, -feature_size:],
        "pixels": no_pixels,
        "last_pixels": no_pixels,
        "steps": rows[:, feature_size:-feature_size],
        "ahead": -1 - np.arange(len(rows), dtype=np.int32),
        "solved": solved,
        "demonstration": all_false,
        "relabelled": all_false,
        "counts": np.array([0, old["added"][task]]),
    }


def _migrated_statistics(old: Plain, stored_format: int, config: Config) -> Plain:
    """Return the observation statistics, with the floor that formats 1 and 2 put under each standard deviation.

    The floor was fixed. Outside Meta-World, format 2 lowered it for a task whose features all varied by less.
    """
    sums, squares = old["feature_sums"], old["feature_squares"]
    floor = np.full(sums.shape[1], 0.03, np.float32)
    if config.policy.features == "motion":
        floor[18:36] = 0.005

    count = np.broadcast_to(old["feature_count"], sums.shape)
    mean = sums / np.maximum(count, 1)
    deviation = np.sqrt(np.maximum(squares / np.maximum(count, 1) - mean**2, 0))
    widest = np.where(deviation > 1e-6 * np.abs(mean), deviation, 0.0).max(axis=1, keepdims=True)
    may_be_lowered = stored_format == 2 and config.has_unknown_units
    lowered = may_be_lowered & (widest > 1e-20) & (widest < floor.min())
    return {
        "feature_moments": np.stack([count, sums, squares], 1),
        "feature_floor": floor * np.where(lowered, widest, 1),
    }
