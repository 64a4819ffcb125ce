"""Brings a stored config, the records around it and resume states from any earlier format to today's.

A new setting is given the value under which the old run behaves as it did, whatever its default is.
"""

import re
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import numpy as np

from mtsac.records.scores import SEED_STRIDE
from mtsac.settings.schema import Config

FORMAT = 4  # of checkpoints, run folders and resume states
Plain = dict[str, Any]


def migrate_config(config: Plain, found: int) -> None:
    if found < 2:
        for task in config["tasks"]:
            task["suite"] = "gymnasium" if task["gym"] else "metaworld"
        config["network"] |= {"critic_family": None, "critic_kwargs": None}
        config["train"] |= {"actor_freeze_updates": 2000, "pushed_share": 0.0, "noise_hold": 1.0}
        config["train"] |= {"spare_updates_per_step": 0.0}
        config["sac"] |= {"critics": 2, "objective": "sac", "gradient_rule": "mean", "rescale_extremes": False}
        config["sac"] |= {"normalize_returns": False, "success_weight": 1.0}
        config["workers"] |= {"turn_steps": None}
    if found < 3:
        for task in config["tasks"]:
            task |= {"success_at": task.get("success_at", "any"), "unwrap": [], "keeps_state": False}
        config |= {"algorithm_kwargs": {}, "demonstrations": []}
        config["network"]["encoder"] = None
        _migrate_network(config["network"])
        if config["sac"]["gradient_rule"] == "cagrad":
            config["sac"]["gradient_rule_kwargs"] = {"c": 0.9} | config["sac"]["gradient_rule_kwargs"]
    if found < 4:
        config["recipe"] = _unnamed_recipe(config)


def _unnamed_recipe(config: Plain) -> str:
    """Name the recipe that a run had before recipes had names."""
    if config["algorithm"] == "a3c":
        return "a3c"
    suites = {"external" if task.get("instances") else task["suite"] for task in config["tasks"]}
    return suites.pop() if suites in ({"metaworld"}, {"dmc"}, {"external"}) else "general"


def migrated_spec(spec: Plain) -> Plain:
    """Its text is under the digest, and so stays as it was written."""
    if spec.get("format", 2) < 3:
        _migrate_network(spec["network"])
        spec["head"] = "tanh_gaussian" if spec.pop("squashed", True) else "gaussian"
        spec.pop("acts_in_numpy", None)
    return spec | {"format": FORMAT}


def _migrate_network(network: Plain) -> None:
    """CARE and FiLM sent the critics' action through their encoders, and FiLM's was shallower and had no context."""
    earlier: dict[str, Plain] = {"care": {"actions": 0}, "film": {"actions": 0, "context": 0, "encoder": [50, 50]}}
    network["kwargs"] = earlier.get(network["family"], {}) | network["kwargs"]
    family, kwargs = network.get("critic_family"), network.get("critic_kwargs")
    if (family or network["family"]) in earlier and (family or kwargs is not None):
        network["critic_kwargs"] = earlier[family or network["family"]] | (kwargs or {})


def migrate_checkpoint(checkpoint: Plain, found: int) -> None:
    migrate_config(checkpoint["config"], found)
    if found < 2:
        for scored in (checkpoint, *checkpoint["checks"].values()):
            scored["plan"]["seed_bits"] = 32
        suites = {task["suite"] for task in checkpoint["config"]["tasks"]}
        used = {"mtsac"} | (suites & {"gymnasium"}) | ({"metaworld", "mujoco"} if "metaworld" in suites else set())
        checkpoint["origin"] = {"packages": {k: v for k, v in checkpoint["packages"].items() if k in used}}
    if found < 4:
        _suspect_unseen_seed(checkpoint)


def migrate_record(record: Plain, found: int) -> None:
    migrate_config(record["config"], found)
    if found < 2:
        record["trained"] = record["finished"]
    if found < 4:
        _suspect_unseen_seed(record)


def _suspect_unseen_seed(record: Plain) -> None:
    """Format 3 did not keep the starts of demonstrations, and its `record` could play those of the unseen score."""
    if any(given["kind"] == "files" for given in record.get("origin", {}).get("given", ())):
        seed = record["config"]["metaworld"]["goal_seed"]
        record["origin"]["demonstrated_seeds"] = [(seed + SEED_STRIDE) % 2**32]


def had_final_scores(found: int, is_benchmark: bool) -> bool:
    return found > 1 or is_benchmark


def saved_at_the_start(found: int) -> bool:
    return found > 1


def counted_voids_as_today(found: int) -> bool:
    return found > 2


def listed_its_defaults(found: int) -> bool:
    return found > 2


def migrate_state(values: Plain, arrays: Mapping[str, Any], found: int, config: Config) -> Mapping[str, Any]:
    """Change `values`, and return the arrays."""
    if found < 3:
        arrays = _migrate_state_to_3(values, arrays, config)
    if found < 4:
        values["training"]["first_versions"] = {}
        rings = [name.removesuffix("solved") for name in arrays if re.fullmatch(r"replay\.\d+\.solved", name)]
        arrays = ChainMap({f"{ring}pinned": np.zeros_like(arrays[f"{ring}solved"]) for ring in rings}, arrays)  # type: ignore[arg-type]
    return arrays


def _migrate_state_to_3(values: Plain, arrays: Mapping[str, Any], config: Config) -> Mapping[str, Any]:
    values["round"] = []  # work that was out is drawn anew
    values["training"] |= {"goal_rules": [], "recordings": 0}
    old = dict(arrays)
    if "critics" not in old:  # A3C's
        return old
    state = {name: array for name, array in old.items() if not name.startswith("replay.")}
    state |= {"diverged": np.zeros((), np.int64), "critics.target": old["targets"]}
    state.setdefault("largest_return", np.zeros(len(old["added"])))
    for name, earlier in (("actor", "actor"), ("critics", "critics"), ("temperature", "log_temperature")):
        parts = (*old[earlier], old["decay"][int(name != "critics")])
        keys = "weights", "optimizer.mean", "optimizer.square", "optimizer.decay"
        state |= {f"{name}.{key}": part for key, part in zip(keys, parts, strict=True)}
    floor = np.full(old["feature_sums"].shape[1], 0.03, np.float32)
    floor[18:36] = 0.005 if config.policy.features == "motion" else 0.03
    for task in range(len(old["added"])):
        state |= {f"replay.{task}.{name}": array for name, array in _migrated_ring(old, task, len(floor)).items()}
    return state | _migrated_statistics(old, floor, config.sac.rescale_extremes)


def _migrated_ring(old: Plain, task: int, width: int) -> Plain:
    """A row held its next observation too. Format 1 did not say which were of successes."""
    rows = old[f"replay.{task}"]
    nothing, no_bytes = np.zeros(len(rows), bool), np.zeros((len(rows), 0), np.uint8)
    return {
        "numbers": rows[:, :width], "last_numbers": rows[::-1, -width:], "pixels": no_bytes, "last_pixels": no_bytes,
        "steps": rows[:, width:-width], "ahead": -1 - np.arange(len(rows), dtype=np.int32),
        "solved": np.unpackbits(old["solved"][task], count=len(rows)) > 0 if "solved" in old else nothing,
        "demonstration": nothing, "relabelled": nothing, "counts": np.array([0, old["added"][task]]),
    }  # fmt: skip


def _migrated_statistics(arrays: Plain, floor: np.ndarray, rescales: bool) -> Plain:
    """Deviations had a floor, which was lowered only for a task whose features were all below it."""
    sums, squares = arrays["feature_sums"], arrays["feature_squares"]
    count = np.broadcast_to(arrays["feature_count"], sums.shape)
    mean = sums / np.maximum(count, 1)
    deviation = np.sqrt(np.maximum(squares / np.maximum(count, 1) - mean**2, 0))
    widest = np.where(deviation > 1e-6 * np.abs(mean), deviation, 0.0).max(axis=1, keepdims=True)
    lowered = rescales & (widest > 1e-20) & (widest < floor.min())
    return {
        "feature_moments": np.stack([count, sums, squares], 1),
        "feature_floor": floor * np.where(lowered, widest, 1),
    }
