"""A run's external episodes on disk: for each task, a Minari dataset that a kill at any instant leaves whole.

Each episode is a file of its own, which is never changed. Minari's main file only links to those.
"""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import minari
import numpy as np
from minari.serialization import serialize_space

from mtsac.core.experience import Recording
from mtsac.core.settings import Config
from mtsac.datasets.minari import dataset_id
from mtsac.store.files import explained, write_file
from mtsac.store.run_folder import RunFolder
from mtsac.suites.external import spaces_of


class Journal:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._run, self._tasks = folder, {task.name: task.external for task in config.tasks if task.external}
        # A file's name is its place among all of them, its steps, and its id.
        self._files = {
            name: sorted(path.name for path in self._folder(name).glob("*-*-*.hdf5")) for name in self._tasks
        }
        self._ids = {_fields(file)[2] for files in self._files.values() for file in files}
        self.count = max((int(_fields(files[-1])[0]) + 1 for files in self._files.values() if files), default=0)
        for name in filter(self._files.get, self._tasks):
            self._write_index(name)

    def add(self, recording: Recording) -> bool:
        """False if it is there already."""
        if recording.id in self._ids:
            return False
        name, steps, last = recording.task, len(recording.actions), np.arange(len(recording.actions))[::-1] == 0
        with explained(self._folder(name)):
            self._folder(name).mkdir(parents=True, exist_ok=True)
        with _writing(self._folder(name) / (file := f"{self.count:09d}-{steps}-{recording.id}.hdf5")) as episode:
            for part, array in recording.observations.items():
                episode[f"observations/{part}".rstrip("/")] = array
            episode.update(actions=recording.actions, rewards=recording.rewards)
            episode.update(terminations=last & recording.terminated, truncations=last & (not recording.terminated))
            episode["infos/corrected"] = np.append(False, recording.corrected)
            if recording.success is not None:
                episode["infos/success"] = np.append(False, last & recording.success)
            episode.attrs.update(id=len(self._files[name]), total_steps=steps, purpose=recording.purpose)
            episode.attrs["version"] = -1 if recording.version is None else recording.version
        self._files[name].append(file)
        self._ids.add(recording.id)
        self.count += 1
        self._write_index(name)
        return True

    def since(self, count: int) -> Iterator[Recording]:
        """Those after the first so many, in the order in which they came."""
        for file, name in sorted((file, name) for name, files in self._files.items() for file in files):
            if int(_fields(file)[0]) >= count:
                with explained(path := self._folder(name) / file), h5py.File(path, "r") as episode:
                    seen, infos, version = episode["observations"], episode["infos"], int(episode.attrs["version"])
                    yield Recording(
                        id=_fields(file)[2],
                        task=name,
                        purpose=episode.attrs["purpose"],
                        version=None if version < 0 else version,
                        observations={part: (seen[part] if part else seen)[:] for part in self._tasks[name].parts},
                        actions=episode["actions"][:],
                        rewards=episode["rewards"][:],
                        corrected=infos["corrected"][1:],
                        terminated=bool(episode["terminations"][-1]),
                        success=bool(infos["success"][-1]) if "success" in infos else None,
                    )

    def _folder(self, name: str) -> Path:
        return self._run.episodes / dataset_id(name) / "data"

    def _write_index(self, name: str) -> None:
        files, (observations, actions) = self._files[name], map(serialize_space, spaces_of(self._tasks[name]))
        with _writing(self._folder(name) / "main_data.hdf5") as index:
            for number, file in enumerate(files):
                index[f"episode_{number}"] = h5py.ExternalLink(file, "/")
        facts = {"dataset_id": dataset_id(name), "task": name, "minari_version": minari.__version__}
        facts |= {
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "observation_space": observations,
            "action_space": actions,
        }
        facts |= {"total_episodes": len(files), "total_steps": sum(int(_fields(file)[1]) for file in files)}
        write_file(self._folder(name) / "metadata.json", json.dumps(facts).encode())


@contextmanager
def _writing(path: Path) -> Iterator[Any]:
    """In memory first: HDF5 crashes on a full disk."""
    with h5py.File(content := io.BytesIO(), "w") as file:
        yield file
    write_file(path, content.getvalue())


def _fields(file: str) -> list[str]:
    return file.removesuffix(".hdf5").split("-")
