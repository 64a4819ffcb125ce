"""Replaces some operations of a traced graph with the faster kernels of `product.cpp`.

There are two kernels. `product(left, right)` is a batched float32 matrix product. `windows(source, index, ends)` is
`source[index]` for rows that may overlap, and serves to cut patches from images and to read the replay buffer.

An update's matrices are small and narrow. On those, MKL, oneDNN and OpenBLAS reach as little as half of a core's peak
speed, and which of them is best depends on the shape and the CPU. A plain register tile that is compiled for the
machine stays close to the peak. Our product also skips the zeros that a ReLU leaves, where that measures as faster.
"""

import os
import platform
import subprocess
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

SOURCE = Path(__file__).with_name("product.cpp")

_MAX_TABLE_ROWS = 256  # for a larger lookup table, the one-hot product costs too much
_MAX_CACHED_NUMBERS = 2**20  # a smaller tensor stays in the CPU's cache, and needs no prefetching
_DECLARATION = "AOTITorchError aoti_torch_cpu_{}({}AtenTensorHandle*)"


def build(compiler: str, folder: Path, threads: int) -> None:
    """Compile the kernels into a library in `folder`."""
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    openmp = ["-Xclang", "-fopenmp"] if _is_apples_clang(compiler) else ["-fopenmp"]
    flags = [
        "-std=c++17",
        "-O2",
        native,
        "-ffp-contract=fast",
        "-fPIC",
        f"-DTHREADS={threads}",
        *openmp * (threads > 1),
    ]
    headers = Path(torch.__file__).with_name("include")
    subprocess.run([compiler, *flags, f"-I{headers}", "-c", SOURCE, "-o", folder / "product.o"], check=True)
    subprocess.run(["ar", "rcs", folder / "libproduct.a", folder / "product.o"], check=True)


def _is_apples_clang(compiler: str) -> bool:
    """Return whether this is the compiler of macOS, which also answers to g++, and refuses a bare -fopenmp."""
    return "Apple" in subprocess.run([compiler, "--version"], capture_output=True, text=True, check=True).stdout


def register(folder: Path) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Declare the two kernels as torch operations.

    Return the decompositions that replace torch's operations with them, and Inductor's options to link them.
    A decomposition returns NotImplemented to leave an operation as it is.
    """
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


def _can_multiply(left: Tensor, right: Tensor) -> bool:
    """Return whether the product kernel can take these operands."""
    return left.dtype == right.dtype == torch.float32 and left.numel() > 0 and right.numel() > 0


def _bmm(left: Tensor, right: Tensor) -> Any:
    return torch.ops.mtsac.product(left, right) if _can_multiply(left, right) else NotImplemented


def _mm(left: Tensor, right: Tensor) -> Any:
    return _bmm(left[None], right[None])[0] if _can_multiply(left, right) else NotImplemented


def _addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    return bias + _mm(left, right) if _can_multiply(left, right) and beta == alpha == 1 else NotImplemented


def _index(source: Tensor, indices: list[Tensor | None]) -> Any:
    """Use the `windows` kernel to cut patches from an image, or to read rows from a large replay buffer.

    Inductor would compute the index again for each number of a patch, and wait for memory at each row of the buffer.
    """
    integer_indices = [index for index in indices if index is not None and index.dtype == torch.int64]
    if source.dtype not in (torch.float32, torch.uint8) or not source.ndim - 1 == len(integer_indices) == len(indices):
        return NotImplemented
    if (
        source.ndim == 2 and source.stride(1) == 1 and 0 < source.stride(0) < source.shape[1]
    ):  # overlapping rows of pixels
        rows, index = source, integer_indices[0]
    elif source.ndim == 3 and source.is_contiguous() and source.numel() > _MAX_CACHED_NUMBERS:
        task, row = integer_indices
        tasks, capacity, _ = source.shape  # a column of the replay buffer
        in_range = (-capacity <= row) & (row < capacity)
        rows = source.flatten(0, 1)
        # A row that is out of range must give an index that the kernel refuses, and not another task's row.
        index = capacity * torch.where(in_range, task, tasks) + row % capacity
    else:
        return NotImplemented
    return torch.ops.mtsac.windows(rows, index.contiguous(), torch.empty(0)).view(*index.shape, rows.shape[1])


def _index_put(sums: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """Compute the gradient of a lookup by task as a matrix product with a one-hot matrix.

    Inductor would add the numbers one by one, and with several threads it would use slow atomic additions.
    """
    *skipped, index = indices
    axis = len(skipped)
    if not accumulate or index is None or index.dtype != torch.int64 or any(other is not None for other in skipped):
        return NotImplemented
    before, size, after = sums.shape[:axis], sums.shape[axis], sums.shape[axis + 1 :]
    if size > _MAX_TABLE_ROWS or values.shape != before + index.shape + after or not _can_multiply(sums, values):
        return NotImplemented
    one_hot = (index.flatten() % size == torch.arange(size)[:, None]).float().expand(before.numel(), -1, -1)
    return sums + _bmm(one_hot, values.reshape(before.numel(), index.numel(), -1)).view(sums.shape)
