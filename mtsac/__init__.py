"""Multi-task reinforcement learning whose best checkpoint earned its score.

The names below are the public Python interface. They load on first use, so that importing mtsac is quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mtsac.errors import InputError, Interrupted, MtsacError, RunError

if TYPE_CHECKING:
    from mtsac.config.loading import load_config
    from mtsac.core.settings import Config
    from mtsac.policy.policy import Policy
    from mtsac.policy_files import load_policy
    from mtsac.service.start import Result, run

__all__ = [
    "Config",
    "InputError",
    "Interrupted",
    "MtsacError",
    "Policy",
    "Result",
    "RunError",
    "load_config",
    "load_policy",
    "run",
]

_HOMES = {
    "Config": "core.settings",
    "load_config": "config.loading",
    "Policy": "policy.policy",
    "load_policy": "policy_files",
    "Result": "service.start",
    "run": "service.start",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mtsac' has no attribute '{name}'")
    return getattr(importlib.import_module(f"mtsac.{_HOMES[name]}"), name)
