"""Gets the update's compiled library: from the cache, or else from a compiler in a separate process.

A later run loads the library in milliseconds. `torch.compile` would instead repeat some of the compiling, and keep the
compiler in the trainer's memory.
"""

import hashlib
import os
import pickle
import platform
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from mtsac import processes
from mtsac.engine import building, narrowing, product
from mtsac.engine.building import Job

Library = Callable[[list[Tensor]], Sequence[Tensor]]


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("MTSAC_CACHE") or Path(home, "mtsac")).absolute()


def has_libraries() -> bool:
    return any(cache_folder().glob("update-*.zip"))


class Build:
    """The making of one library. `library` is there at once if the cache has it. Otherwise, call `start`."""

    def __init__(self, job: Job) -> None:
        self.library: Library | None = None
        self._job = job
        self._scratch = tempfile.TemporaryDirectory(prefix="mtsac-build-", ignore_cleanup_errors=True)
        self._folder = Path(self._scratch.name)
        self._process: processes.Child | None = None
        self._archive = cache_folder() / f"update-{cache_key(job)}.zip"
        with suppress(Exception):  # the archive may be missing, damaged, or built for other system libraries
            shutil.unpack_archive(self._archive, self._folder / "cached")
            self.library = _load(self._folder / "cached")

    def start(self) -> None:
        """Start the compiler in the background."""
        (self._folder / "job").write_bytes(pickle.dumps(self._job))
        with (self._folder / "log").open("wb") as output:
            self._process = processes.Child(building.__name__, [self._scratch.name], output)

    def done(self) -> bool:
        """Return whether the compiler has ended, successfully or not."""
        return self._process is None or self._process.poll() is not None

    def finish(self) -> Library:
        """Return the library, or raise an error that says why there is none. Call this once `done` is true."""
        if self.library is None:
            if self._process and self._process.poll():
                lines = (self._folder / "log").read_text(errors="replace").strip().splitlines()
                raise RuntimeError(lines[-1] if lines else f"the compiler ended with status {self._process.poll()}")
            self.library = _load(self._folder / "built")
            with suppress(OSError):  # an unwritable cache costs the next run a build
                self._add_to_cache()
        return self.library

    def close(self) -> None:
        """End the compiler if it still runs, and delete its temporary files."""
        if self._process:
            self._process.end(grace=0)
        self._scratch.cleanup()

    def _add_to_cache(self) -> None:
        self._archive.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._archive.parent) as partial:  # other runs share the cache
            os.replace(shutil.make_archive(f"{partial}/update", "zip", self._folder / "built"), self._archive)


def _load(folder: Path) -> Library:
    library: Library = torch._C._aoti.AOTIModelContainerRunnerCpu(str(folder / "update.so"), 1).run  # type: ignore[attr-defined,call-arg,unused-ignore]
    return library


def cache_key(job: Job) -> str:
    """Return the library's key in the cache: a hash of the job, the machine, and our code that builds libraries."""
    cpu_features = sorted(key for key, value in torch.cpu.get_capabilities().items() if value is True)
    cpu_features.append(str(torch.cpu.get_capabilities().get("cpu_name")))  # the build may use more than torch lists
    machine = str(torch.__version__), platform.machine(), platform.libc_ver(), cpu_features
    files = product.SOURCE, product.__file__, narrowing.__file__, building.__file__
    return hashlib.sha256(repr((job, machine, [Path(file).read_text() for file in files])).encode()).hexdigest()[:24]
