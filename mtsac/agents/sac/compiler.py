"""Compiles the update for this CPU into a cached library, in a process of its own.

This is Inductor, the compiler behind `torch.compile`, run ahead of time. A later run loads the library in
milliseconds, where `torch.compile` would trace the function again and keep the compiler in the trainer's memory.
"""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from mtsac import processes
from mtsac.agents.sac.update import Blueprint, SacUpdate

_OPTIONS = {
    "compile_threads": 1,
    "assert_indirect_indexing": False,  # every index comes from a checked task or a ring's size
    "max_pointwise_cat_inputs": 0,  # write the parts of a concatenation in place, without masked loads
    "cpp.enable_floating_point_contract_flag": "fast",
}


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("MTSAC_CACHE") or Path(home, "mtsac"))


class Build:
    def __init__(self, blueprint: Blueprint, threads: int) -> None:
        self.blueprint = blueprint
        self._scratch = tempfile.TemporaryDirectory(prefix="mtsac-build-", ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "log")
        self._library = self._folder() / f"update-{_fingerprint(blueprint, threads)}.so"
        self._process = None
        if not self._library.exists():
            with self._log.open("wb") as output:
                arguments = [
                    msgspec.json.encode(blueprint).decode(),
                    str(threads),
                    self._scratch.name,
                    str(self._library),
                ]
                self._process = processes.start_module(__name__, arguments, output)

    def done(self) -> bool:
        return self._process is None or self._process.poll() is not None

    def load(self) -> Callable[[list[Tensor]], Sequence[Tensor]]:
        if not self._library.exists():
            raise RuntimeError(" ".join(self._log.read_text(errors="replace").strip().splitlines()[-1:])[:300])
        try:
            return torch._C._aoti.AOTIModelContainerRunnerCpu(str(self._library), 1).run  # type: ignore[no-any-return,attr-defined,call-arg,unused-ignore]
        except RuntimeError:
            self._library.unlink(missing_ok=True)  # so that the next run builds it again
            raise

    def close(self) -> None:
        if self._process:
            processes.kill(self._process)
        self._scratch.cleanup()

    def _folder(self) -> Path:
        """A user's own network is never cached: what its code depends on cannot be known."""
        try:
            cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            return Path(self._scratch.name)
        cached = ":" not in self.blueprint.network.family and os.access(cache_folder(), os.W_OK)
        return cache_folder() if cached else Path(self._scratch.name)


def _fingerprint(blueprint: Blueprint, threads: int) -> str:
    package = Path(__file__).parents[2]
    sources = ["agents/sac/compiler", "agents/sac/flat", "agents/sac/update", "core/features", "policy/policy"]
    sources += [f"networks/{name}" for name in ("layers", "building", "soft_modules")]
    machine = [
        str(torch.__version__),
        {key: value for key, value in torch.cpu.get_capabilities().items() if value is True},
    ]
    code = [(package / f"{name}.py").read_text() for name in sources]
    return hashlib.sha256(msgspec.json.encode([blueprint, threads, machine, code], order="sorted")).hexdigest()[:24]


def _compile(blueprint: Blueprint, threads: int, scratch: Path, library: Path) -> None:
    from torch._inductor import aot_compile

    torch.set_num_threads(threads)
    update = SacUpdate(blueprint)
    data, noise, rates = update.empty_inputs(torch.device("cpu"))
    example = (*update.initial_state(1.0), *data, *noise, rates)
    options = {**_OPTIONS, "aot_inductor.output_path": str(scratch / "update.so")}
    built = aot_compile(update.traced(example), example, options=options)
    with tempfile.NamedTemporaryFile(dir=library.parent, delete=False) as partial:  # other runs share the cache
        shutil.copyfile(str(built), partial.name)
        os.fsync(partial.fileno())
    os.replace(partial.name, library)


if __name__ == "__main__":
    processes.follow_parent(by_kernel=False)  # the C++ compiler has to end too
    _compile(msgspec.json.decode(sys.argv[1], type=Blueprint), int(sys.argv[2]), Path(sys.argv[3]), Path(sys.argv[4]))
