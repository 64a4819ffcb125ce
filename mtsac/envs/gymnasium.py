"""Whatever `gymnasium.make` can make."""

import subprocess
from collections.abc import Iterator
from typing import Any

import gymnasium
from msgspec.structs import replace

from mtsac import processes
from mtsac.envs.suite import Suite
from mtsac.extensions import plugins
from mtsac.settings.schema import Task

_LIST_REGISTRY = "import gymnasium, sys; [*map(__import__, sys.argv[1:])]; print(*gymnasium.registry)"


class Gymnasium(Suite):
    packages = ("gymnasium",)

    def make(self, name: str, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        return gymnasium.make(plugins.registered(name), **{"disable_env_checker": True} | kwargs)

    @classmethod
    def expand(cls, task: Task) -> list[Task]:
        if not task.gym:
            raise ValueError("a Gymnasium task needs its id, as in {name: swing, gym: Pendulum-v1}.")
        return [replace(task, name=task.name or task.gym)]

    def packages_of(self, task: Task) -> tuple[str, ...]:
        entry_point = str(getattr(gymnasium.registry.get(task.gym or ""), "entry_point", ""))
        return (*self.packages, "mujoco") if ".mujoco." in entry_point else self.packages

    def unknown_to_workers(self) -> Iterator[str]:
        ids = {task.gym: task.name for task in self.config.tasks if task.gym in gymnasium.registry}
        if not ids:
            return
        command, environment = processes.python("-c", _LIST_REGISTRY, *plugins.task_modules(self.config))
        known = subprocess.run(command, env=environment, capture_output=True, text=True, check=False).stdout.split()
        for gym, name in ids.items():
            if known and gym not in known:
                yield (
                    f"task '{name}': '{gym}' is registered only in this process, and workers are others. Name the "
                    f"module that registers it, as in 'my_tasks:{gym}', or train with inline=True."
                )
