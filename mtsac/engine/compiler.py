"""Compiles a traced update into a shared library for this CPU, in a separate process, and caches the library.

The compiler is Inductor, which is behind `torch.compile`, run ahead of time. A later run loads the library in
milliseconds. `torch.compile` would instead repeat some of the compiling, and keep the compiler in the trainer's memory.
"""

import gc
import hashlib
import os
import pickle
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from mtsac import processes
from mtsac.engine import narrowing, product
from mtsac.engine.tracing import FlatUpdate, trace

Library = Callable[[list[Tensor]], Sequence[Tensor]]

_OPTIONS = {
    "compile_threads": 1,
    "max_pointwise_cat_inputs": 0,  # write the pieces of a concatenation in place, without masked loads
    "cpp.enable_floating_point_contract_flag": "fast",
    "fallback_random": True,  # plug-ins then draw from torch's generator, as they do in an eager round
    # The remaining options only shorten the build.
    "cpp.vec_isa_ok": True,  # otherwise Inductor compiles and runs a probe for each instruction set
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.enable_line_tables": False,
    "pattern_matcher": False,
}


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("MTSAC_CACHE") or Path(home, "mtsac")).absolute()


def compiler_name() -> str:
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


class Build:
    """The making of one library. It comes from the cache if possible, and otherwise from a background process."""

    def __init__(self, update: FlatUpdate, threads: int, check_indices: bool) -> None:
        self.library: Library | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="mtsac-build-", ignore_cleanup_errors=True)
        self._folder = Path(self._scratch.name)
        self._process = None
        options = _OPTIONS | {"assert_indirect_indexing": check_indices, "cpp.dynamic_threads": threads > 1}
        self._archive = cache_folder() / f"update-{_cache_key(update, threads, options)}.zip"
        with suppress(Exception):  # the archive may be missing, damaged, or built for other system libraries
            shutil.unpack_archive(self._archive, self._folder / "cached")
            self.library = _load(self._folder / "cached")
            return
        (self._folder / "job").write_bytes(pickle.dumps((update.source(), threads, options)))
        with (self._folder / "log").open("wb") as output:
            self._process = processes.Child(__name__, [self._scratch.name], output)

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


def _cache_key(update: FlatUpdate, threads: int, options: dict[str, object]) -> str:
    """Return the library's key in the cache: a hash of the update, the machine, the options and our own kernels."""
    cpu_features = sorted(key for key, value in torch.cpu.get_capabilities().items() if value is True)
    cpu_features.append(str(torch.cpu.get_capabilities().get("cpu_name")))  # the build may use more than torch lists
    machine = str(torch.__version__), platform.machine(), platform.libc_ver(), cpu_features
    our_sources = [Path(file).read_text() for file in (product.SOURCE, product.__file__, narrowing.__file__)]
    key = update.fingerprint(), threads, options, machine, our_sources
    return hashlib.sha256(repr(key).encode()).hexdigest()[:24]


def _compile_in_parallel(pool: Executor, *other_jobs: Future[None]) -> None:
    """Patch Inductor to compile its C++ wrapper in the background, while it compiles its kernels.

    Linking then waits for the wrapper, and for the `other_jobs`.
    """
    from torch._inductor.cpp_builder import CppBuilder

    build = CppBuilder.build
    pending = list(other_jobs)

    def build_soon(builder: CppBuilder) -> None:
        target = builder.get_target_file_path()
        if target.endswith(".wrapper.o"):
            pending.append(pool.submit(build, builder))
            return
        if target.endswith(".so"):
            for job in pending:
                job.result()
        build(builder)

    CppBuilder.build = build_soon  # type: ignore[method-assign,assignment]


def _compile(folder: Path) -> None:
    """Build the library for the job in `folder`. This is what the compiler's process runs."""
    from torch._inductor import aot_compile

    source, threads, options = pickle.loads((folder / "job").read_bytes())  # from our own private folder
    torch.set_num_threads(threads)
    example = tuple(torch.empty(shape, dtype=dtype) for shape, dtype in source.inputs)
    options["aot_inductor.output_path"] = str(folder / "work" / "update.so")
    with ThreadPoolExecutor() as pool:
        _compile_in_parallel(pool, pool.submit(product.build, compiler_name(), folder, threads))
        decompositions, link_options = product.register(folder)
        graph = trace(source.function(), example, decompositions)
        narrowing.narrow_products(graph, torch.ops.mtsac.product.default)
        narrowing.transpose_products(graph, torch.ops.mtsac.product.default)
        narrowing.narrow_concatenations(graph)
        narrowing.narrow_windows(graph, torch.ops.mtsac.windows.default)
        built = Path(str(aot_compile(graph, example, options=options | link_options)))
    (folder / "built").mkdir()
    for suffix in (".so", ".json"):  # the JSON file lists the operations for which the library calls torch
        with suppress(FileNotFoundError):
            shutil.move(built.with_suffix(suffix), folder / "built" / f"update{suffix}")


if __name__ == "__main__":
    gc.disable()  # garbage collection would take a sixth of the compiler's time
    _compile(Path(sys.argv[1]))
    os._exit(0)
