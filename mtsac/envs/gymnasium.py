"""The suite of all tasks that `gymnasium.make` can make."""

import subprocess
from collections.abc import Iterator
from typing import Any

import gymnasium
from msgspec.structs import replace

from mtsac import processes
from mtsac.envs.suite import Suite
from mtsac.extensions import plugins
from mtsac.settings.schema import Task

# A program that imports the modules in its arguments, and prints the ids that are then registered.
_LIST_REGISTRY = "import gymnasium, sys; [*map(__import__, sys.argv[1:])]; print(*gymnasium.registry)"


class Gymnasium(Suite):
    """Serves each entry that has `gym`."""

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
        """Ask a new process which ids it finds, since an id that the user's script registered is missing there."""
        names_by_id = {task.gym: task.name for task in self.config.tasks if task.gym in gymnasium.registry}
        if not names_by_id:
            return
        command, variables = processes.python("-c", _LIST_REGISTRY, *plugins.task_modules(self.config))
        known_ids = subprocess.run(command, env=variables, capture_output=True, text=True, check=False).stdout.split()
        for gym_id, name in names_by_id.items():
            if known_ids and gym_id not in known_ids:
                yield (
                    f"task '{name}': '{gym_id}' is registered only in this process, and workers are others. Name the "
                    f"module that registers it, as in 'my_tasks:{gym_id}', or train with inline=True."
                )
