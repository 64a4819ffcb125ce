"""Writes a Minari dataset whole or not at all, in a process of its own: HDF5 crashes on a full disk."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mtsac import processes
from mtsac.errors import RunError
from mtsac.store.files import explain_write_errors, file_name


class Header(NamedTuple):
    id: str  # such as "reach/mtsac-v0"
    observation_space: Any
    action_space: Any
    env_spec: Any
    facts: dict[str, Any]


def dataset_id(task: str) -> str:
    return f"{file_name(task, dots=False).ljust(2, '_')}/mtsac-v0"


def write_dataset(root: Path, header: Header, episodes: Iterable[Any]) -> int:
    """Return the number of steps in these `EpisodeBuffer`s, which are written one at a time."""
    steps, (command, environment) = 0, processes.python("-m", __name__)
    with explain_write_errors(root):
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root, prefix=".partial-") as partial:
            environment["MINARI_DATASETS_PATH"] = partial
            writer = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
            with suppress(BrokenPipeError), writer:
                assert writer.stdin is not None
                pickle.dump(tuple(header), writer.stdin)
                for episode in episodes:
                    pickle.dump(episode, writer.stdin)
                    steps += len(episode.rewards)
            if writer.wait():
                raise RunError(f"cannot write {root / header.id}. Earlier files are whole. Is there room for it?")
            namespace = root / header.id.partition("/")[0]
            namespace.mkdir(exist_ok=True)
            for path in Path(partial, namespace.name).iterdir():
                if not os.path.lexists(namespace / path.name):  # a namespace may have its own description
                    path.replace(namespace / path.name)
    return steps


def _write_what_comes_in() -> None:
    import minari

    def failed(_: object) -> None:
        os._exit(1)

    sys.unraisablehook = failed  # h5py reports a failed write as it lets go of the file
    warnings.simplefilter("ignore")  # of the authors and links that Minari would like
    header = Header(*pickle.load(sys.stdin.buffer))  # from our own parent
    spaces = {"observation_space": header.observation_space, "action_space": header.action_space}
    dataset = minari.create_dataset_from_buffers(header.id, [], algorithm_name="mtsac", jpeg_encoding=False, **spaces)
    dataset.storage.update_metadata(header.facts)
    # Given an `env_spec`, Minari would make the task, to look at its spaces.
    file = Path(dataset.storage.data_path, "metadata.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"env_spec": header.env_spec.to_json()}))
    with suppress(EOFError):
        while True:
            dataset.storage.update_episodes([pickle.load(sys.stdin.buffer)])


if __name__ == "__main__":
    _write_what_comes_in()
