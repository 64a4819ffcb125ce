"""Puts our own kernels in the place of a graph's float32 matrix products, patches of images and reads of replay.

On an update's small and narrow matrices, MKL, oneDNN and OpenBLAS fall short of a core's peak by up to half, and which
is ahead depends on the shape and the CPU. A plain register tile, compiled for the machine, stays close to the peak.
It also skips the zeros that a ReLU leaves, which no library does, wherever it measures that to be faster.
"""

import os
import platform
import subprocess
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

SOURCE = Path(__file__).with_name("product.cpp")

_MOST_LOOKED_UP, _MOST_IN_CACHE = 256, 2**20
_DECLARATION = "AOTITorchError aoti_torch_cpu_{}({}AtenTensorHandle*)"


def build(compiler: str, folder: Path, threads: int) -> None:
    """Compile the kernels into a library in `folder`."""
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    flags = [
        "-std=c++17",
        "-O2",
        native,
        "-ffp-contract=fast",
        "-fPIC",
        f"-DTHREADS={threads}",
        *["-fopenmp"] * (threads > 1),
    ]
    headers = Path(torch.__file__).with_name("include")
    subprocess.run([compiler, *flags, f"-I{headers}", "-c", SOURCE, "-o", folder / "product.o"], check=True)
    subprocess.run(["ar", "rcs", folder / "libproduct.a", folder / "product.o"], check=True)


def register(folder: Path) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Return the decompositions that lead to the kernels, and Inductor's options to link them from `folder`."""
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("LIBRARY_PATH")]))
    torch.library.define("mtsac::product", "(Tensor left, Tensor right) -> Tensor")
    torch.library.register_fake("mtsac::product", lambda left, right: left.new_empty(*left.shape[:2], right.shape[2]))
    torch.library.define("mtsac::windows", "(Tensor source, Tensor index, Tensor ends) -> Tensor")
    torch.library.register_fake(
        "mtsac::windows",
        lambda rows, index, ends: (ends if len(ends) else rows).new_empty(index.numel(), rows.shape[1]),
    )
    aten = torch.ops.aten
    decompositions: dict[Any, Any] = {aten.bmm.default: _bmm, aten.mm.default: _mm, aten.addmm.default: _addmm}
    decompositions |= {aten.index.Tensor: _index, aten.index_put.default: _index_put}
    shims = {
        getattr(torch.ops.mtsac, name).default: [_DECLARATION.format(name, "AtenTensorHandle, " * operands)]
        for name, operands in (("product", 2), ("windows", 3))
    }
    return decompositions, {"aot_inductor.custom_ops_to_c_shims": shims, "aot_inductor.custom_op_libs": ["product"]}


def _suits(left: Tensor, right: Tensor) -> bool:
    return left.dtype == right.dtype == torch.float32 and left.numel() > 0 and right.numel() > 0


def _bmm(left: Tensor, right: Tensor) -> Any:
    return torch.ops.mtsac.product(left, right) if _suits(left, right) else NotImplemented


def _mm(left: Tensor, right: Tensor) -> Any:
    return _bmm(left[None], right[None])[0] if _suits(left, right) else NotImplemented


def _addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    return bias + _mm(left, right) if _suits(left, right) and beta == alpha == 1 else NotImplemented


def _index(source: Tensor, indices: list[Tensor | None]) -> Any:
    """Inductor would work out the index again for each number of a window, and wait for each row of replay in turn."""
    given = [index for index in indices if index is not None and index.dtype == torch.int64]
    if source.dtype not in (torch.float32, torch.uint8) or not source.ndim - 1 == len(given) == len(indices):
        return NotImplemented
    if source.ndim == 2 and source.stride(1) == 1 and 0 < source.stride(0) < source.shape[1]:
        rows, index = source, given[0]
    elif source.ndim == 3 and source.is_contiguous() and source.numel() > _MOST_IN_CACHE:
        (task, slot), (tasks, slots, _) = given, source.shape
        inside = (-slots <= slot) & (slot < slots)
        rows, index = source.flatten(0, 1), slots * torch.where(inside, task, tasks) + slot % slots
    else:
        return NotImplemented
    return torch.ops.mtsac.windows(rows, index.contiguous(), torch.empty(0)).view(*index.shape, rows.shape[1])


def _index_put(sums: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """The gradient of a lookup by task. Inductor would add number by number, and on threads atomically."""
    *skipped, index = indices
    axis = len(skipped)
    if not accumulate or index is None or index.dtype != torch.int64 or any(one is not None for one in skipped):
        return NotImplemented
    before, size, after = sums.shape[:axis], sums.shape[axis], sums.shape[axis + 1 :]
    if size > _MOST_LOOKED_UP or values.shape != before + index.shape + after or not _suits(sums, values):
        return NotImplemented
    members = (index.flatten() % size == torch.arange(size)[:, None]).float().expand(before.numel(), -1, -1)
    return sums + _bmm(members, values.reshape(before.numel(), index.numel(), -1)).view(sums.shape)
