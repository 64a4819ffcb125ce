"""The compiler's process, which turns a template of the update into a shared library for this CPU.

The compiler is Inductor, which is behind `torch.compile`, run ahead of time.
"""

import gc
import os
import pickle
import shutil
import sys
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtsac.engine import narrowing, product
from mtsac.engine.template import Template
from mtsac.engine.tracing import trace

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
    "use_pre_grad_passes": False,
}
_TYPICAL_SIZES = 17, 6  # Inductor lays its loops out for free sizes like these. The result is right for any others too.


class Job(NamedTuple):
    """All that a library depends on, besides the machine and mtsac's own code."""

    template: Template
    free_sizes: int  # how many. The library's first input is a tensor whose shape gives them.
    threads: int
    check_indices: bool


def compiler_name() -> str:
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def _build(folder: Path) -> None:
    """Build the library for the job in `folder`."""
    job: Job = pickle.loads((folder / "job").read_bytes())  # from our own private folder
    torch.set_num_threads(job.threads)
    torch.fx.config.do_not_emit_stack_traces = True
    options = _OPTIONS | {"assert_indirect_indexing": job.check_indices, "cpp.dynamic_threads": job.threads > 1}
    options["aot_inductor.output_path"] = str(folder / "work" / "update.so")
    with ThreadPoolExecutor() as pool:
        _speed_up_inductor(pool, pool.submit(product.build, compiler_name(), folder, job.threads))
        decompositions, link_options = product.register(folder)
        example = _fake_inputs(job)
        graph = trace(lambda sizes, *inputs: job.template.at(sizes.shape).play(inputs), example, decompositions)
        narrowing.narrow_products(graph, torch.ops.mtsac.product.default)
        narrowing.transpose_products(graph, torch.ops.mtsac.product.default)
        if not job.free_sizes:  # only an update with images gains from these, and its sizes are fixed
            narrowing.narrow_concatenations(graph)
            narrowing.narrow_windows(graph, torch.ops.mtsac.windows.default)
        built = Path(str(torch._inductor.aot_compile(graph, example, options=options | link_options)))
    if any(size.node.expr.is_number for size in example[0].shape):  # type: ignore[attr-defined]
        raise RuntimeError("the library would be right for only one size of task")
    (folder / "built").mkdir()
    for suffix in (".so", ".json"):  # the JSON file lists the operations for which the library calls torch
        with suppress(FileNotFoundError):
            shutil.move(built.with_suffix(suffix), folder / "built" / f"update{suffix}")


def _fake_inputs(job: Job) -> tuple[Tensor, ...]:
    """Return the library's inputs as tensors without values, in whose shapes the free sizes are symbols."""
    from torch.fx.experimental import _config, symbolic_shapes

    _config.backed_size_oblivious = True  # otherwise a symbol is taken to be at least 2
    mode = torch._subclasses.FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv(), allow_non_fake_inputs=True)
    context: Any = symbolic_shapes.StatelessSymbolicContext([symbolic_shapes.DimDynamic.DYNAMIC] * job.free_sizes)
    sizes = mode.from_tensor(torch.empty(_TYPICAL_SIZES[: job.free_sizes]), symbolic_context=context)
    for size in sizes.shape:
        torch._check((size >= 1) & (size < 2**31))  # type: ignore[no-untyped-call]
    with mode:
        return sizes, *job.template.at(sizes.shape).empty_inputs()


def _speed_up_inductor(pool: Executor, *other_jobs: Future[None]) -> None:
    """Patch Inductor to compile its C++ wrapper in the background, while it compiles its kernels.

    Linking then waits for the wrapper, and for the `other_jobs`.
    """
    from torch._inductor import cpp_builder

    build = cpp_builder.CppBuilder.build
    pending = list(other_jobs)

    def build_soon(builder: cpp_builder.CppBuilder) -> None:
        target = builder.get_target_file_path()
        if target.endswith(".wrapper.o"):
            pending.append(pool.submit(build, builder))
            return
        if target.endswith(".so"):
            for job in pending:
                job.result()
        build(builder)

    cpp_builder.CppBuilder.build = build_soon  # type: ignore[method-assign,assignment]
    # Printing thousands of warnings about torch's own headers would take a third of the C++ compiler's time.
    cpp_builder._get_warning_all_cflag = lambda warning_all=True: ["w"]


if __name__ == "__main__":
    gc.disable()  # garbage collection would take a sixth of the compiler's time
    _build(Path(sys.argv[1]))
    os._exit(0)
