"""Brings a stored config, and the records around it, from any earlier format to today's.

A new setting is given the value under which the old run behaves as it did, whatever its default is.
"""

from typing import Any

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


def migrate_checkpoint(checkpoint: Plain, found: int) -> None:
    migrate_config(checkpoint["config"], found)
    if found < 2:
        for scored in (checkpoint, *checkpoint["checks"].values()):
            scored["plan"]["seed_bits"] = 32
        suites = {task["suite"] for task in checkpoint["config"]["tasks"]}
        used = {"mtsac"} | (suites & {"gymnasium"}) | ({"metaworld", "mujoco"} if "metaworld" in suites else set())
        checkpoint["origin"] = {"packages": {k: v for k, v in checkpoint["packages"].items() if k in used}}


def migrate_record(record: Plain, found: int) -> None:
    migrate_config(record["config"], found)
    if found < 2:
        record["trained"] = record["finished"]
