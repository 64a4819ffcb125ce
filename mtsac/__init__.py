"""Multi-task reinforcement learning whose best checkpoint earned its score.

The names below are the public Python interface. They load on first use, so that importing mtsac is quick.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from mtsac.errors import InputError, Interrupted, MtsacError, RunError

if sys.platform == "win32":
    raise ImportError("mtsac runs on Linux and macOS. On Windows, use WSL.")

if TYPE_CHECKING:
    from mtsac.acting.policy import Policy
    from mtsac.agents.agent import Agent, Trained
    from mtsac.agents.gradient_rules import GradientRule
    from mtsac.agents.optimizers import Optimizer
    from mtsac.agents.sac import SAC, Objective
    from mtsac.agents.td3 import TD3
    from mtsac.config.loading import load_config
    from mtsac.config.settling import make_task
    from mtsac.envs.suite import Suite
    from mtsac.extensions.logged_values import log
    from mtsac.policy_files import load_policy
    from mtsac.replay.samplers import Sampler
    from mtsac.service.start import Result, run
    from mtsac.settings.schema import Config
    from mtsac.store.sink import Sink

__all__ = [
    "SAC", "TD3", "Agent", "Config", "GradientRule", "InputError", "Interrupted", "MtsacError", "Objective",
    "Optimizer", "Policy", "Result", "RunError", "Sampler", "Sink", "Suite", "Trained", "load_config", "load_policy",
    "log", "make_task", "run",
]  # fmt: skip
_HOMES = {
    "Agent": "agents.agent", "Trained": "agents.agent", "SAC": "agents.sac", "Objective": "agents.sac",
    "TD3": "agents.td3", "GradientRule": "agents.gradient_rules", "Optimizer": "agents.optimizers",
    "Sampler": "replay.samplers", "Sink": "store.sink", "Suite": "envs.suite", "log": "extensions.logged_values",
    "Config": "settings.schema", "load_config": "config.loading", "make_task": "config.settling",
    "Policy": "acting.policy", "load_policy": "policy_files", "Result": "service.start", "run": "service.start",
}  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("mtsac.machine").package_version("mtsac")
    if name not in _HOMES:
        raise AttributeError(f"module 'mtsac' has no attribute '{name}'")
    return getattr(importlib.import_module(f"mtsac.{_HOMES[name]}"), name)
