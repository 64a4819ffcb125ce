"""Our C++ kernels, on the shapes and memory layouts that a user's network may bring, and the graph rewrites."""

import subprocess
import sys

import pytest
import torch
from test_engines import needs_compiler

from mtsac.engine import product
from mtsac.engine.narrowing import narrow_products, narrow_windows, transpose_products
from mtsac.engine.tracing import trace

SCRIPT = """
import ctypes, itertools, pathlib, subprocess, sys, pytest, torch
from unittest import mock
from mtsac.engine import building, product

folder = pathlib.Path(sys.argv[1])
product.build(building.compiler_name(), folder, threads=int(sys.argv[2]))
torch_libraries = pathlib.Path(torch.__file__).with_name("lib")
link = ["-shared", "-fopenmp", folder / "product.o", f"-L{torch_libraries}", "-ltorch_cpu", "-o", folder / "product.so"]
subprocess.run([building.compiler_name(), *link], check=True)
library = ctypes.CDLL(folder / "product.so")
pointer, capsule = ctypes.pythonapi.PyCapsule_GetPointer, ctypes.pythonapi.PyCapsule_New
pointer.restype, capsule.restype = ctypes.c_void_p, ctypes.py_object

def layouts(rows, columns, least=-9):
    draw = lambda *shape: torch.threshold(torch.randn(shape), least, 0)
    yield draw(2, rows, columns)
    yield draw(2, columns, rows).mT
    yield draw(1, 2 * rows, 3 * columns)[:, ::2, 1::3].expand(2, -1, -1)

def product_of(pair, kernel=library.aoti_torch_cpu_product):
    capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(pair)
    handles = [ctypes.c_void_p(pointer(ctypes.py_object(wrapped), None)) for wrapped in capsules]
    assert kernel(*handles, ctypes.byref(result := ctypes.c_void_p())) == 0
    return torch._C._aoti.alloc_tensor_by_stealing_from_void_ptr(capsule(result, None, None))

count = 0
for rows, depth, columns in itertools.product((1, 6, 71), (1, 7, 16, 801), (1, 16, 43, 64, 130, 400)):
    for pair in itertools.product([*layouts(rows, depth), *layouts(rows, depth, least=0)], layouts(depth, columns)):
        found = product_of(pair)
        torch.testing.assert_close(found, pair[0] @ pair[1], atol=1e-3, rtol=1e-4)
        assert all(torch.equal(found, product_of(pair)) for _ in range(2))  # successive calls use different kernels
        alone = [stack[:1] for stack in pair]  # threads split a single matrix in another way
        torch.testing.assert_close(product_of(alone), found[:1], atol=1e-3, rtol=1e-4)
        count += 1
for least in ((-9, 0.5), (0.5, -9)):  # the gradient of a layer's weights, with the zeros on either side
    pair = [torch.threshold(torch.randn(2, 90, size), at, 0) for size, at in zip((64, 128), least)]
    torch.testing.assert_close(product_of([pair[0].mT, pair[1]]), pair[0].mT @ pair[1], atol=1e-3, rtol=1e-4)
for shape, axis in (((5,), 0), ((5, 3, 16), 0), ((2, 5, 64), 1)):  # the gradients of lookups
    sums, index = torch.randn(shape), [None] * axis + [torch.randint(-5, 5, (40,))]
    arguments = sums, index, torch.randn(*shape[:axis], 40, *shape[axis + 1 :]), True
    with mock.patch.object(product, "_bmm", lambda *pair: product_of(pair)):
        torch.testing.assert_close(product._index_put(*arguments), torch.ops.aten.index_put(*arguments))
for width in (1, 4, 13):
    pixels, ends, index = torch.randint(256, (99,)).byte(), torch.tensor([-0.5, 0.5]), torch.randint(-20, 20, (5, 7))
    whole, scaled = (image.as_strided((20, width), (3, 1)) for image in (pixels, pixels / 255 - 0.5))
    for source, given, wanted in ((whole, ends, scaled), (whole, ends[:0], whole), (scaled, ends[:0], scaled)):
        found = product_of([source, index, given], library.aoti_torch_cpu_windows)
        torch.testing.assert_close(found, wanted[index.flatten()], atol=2e-7 if len(given) else 0, rtol=0)
replay, task, row = torch.randn(3, 40_000, 9), torch.randint(-3, 3, (50,)), torch.randint(-40_000, 40_000, (50,))
windows = lambda *operands: product_of(operands, library.aoti_torch_cpu_windows)
with mock.patch.object(torch.ops.mtsac, "windows", windows, create=True):
    assert torch.equal(product._index(replay, [task, row]), replay[task, row])
    for outside in ((3, 0), (-4, 0), (0, 40_000), (1, -40_001)):
        with pytest.raises(AssertionError):
            product._index(replay, list(torch.tensor(outside)[:, None]))
print(count, "products agree")
"""


@needs_compiler
@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.slow
def test_the_product_matches_torchs_and_every_kernel_gives_the_same_bits(tmp_path, threads):
    """This runs in its own process, because a wrong index in a kernel would crash the process."""
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, str(threads)], capture_output=True, text=True)
    assert done.stdout == "1296 products agree\n", done.stderr


def shape_of_product_after(rewrite, read):
    """Rewrite the graph of `read(product)`, check that its result is unchanged, and return the product's new shape."""
    operands, bmm = (torch.randn(2, 4, 5), torch.randn(2, 5, 6)), torch.ops.aten.bmm.default
    graph = trace(lambda left, right: read(bmm(left, right)), operands)
    rewrite(graph, bmm)
    torch.testing.assert_close(graph(*operands), read(bmm(*operands)))
    (node,) = trace(graph, operands).graph.find_nodes(op="call_function", target=bmm)
    return node.meta["val"].shape


@pytest.mark.parametrize(
    ("read", "columns"),
    [
        (lambda c: c.sum(0, keepdim=True).view(4, 6)[:, 4:6], 2),
        (lambda c: c[..., 1::2], 3),
        (lambda c: c[:, 1:3], 6),
        (lambda c: c.view(2, 6, 4)[..., 1:3], 6),
        (lambda c: c.sum(-1)[:, 1:3], 6),
        (lambda c: c[..., :2] + c[..., 4:], 6),
        (lambda c: c, 6),
    ],
)
def test_a_product_loses_only_the_columns_that_nothing_reads(read, columns):
    assert shape_of_product_after(narrow_products, read)[-1] == columns


@pytest.mark.parametrize(
    ("read", "swapped"),
    [
        (lambda c: c.view(2, 4, 6).permute(0, 2, 1).flatten(1), True),
        (lambda c: c.view(2, 6, 4).permute(0, 2, 1).flatten(1), False),
        (lambda c: c.permute(1, 0, 2).flatten(1), False),
        (lambda c: c.permute(0, 2, 1).flatten(1) + c.flatten(1), False),
    ],
)
def test_a_product_that_is_only_read_transposed_is_computed_transposed(read, swapped):
    assert shape_of_product_after(transpose_products, read) == ((2, 6, 4) if swapped else (2, 4, 6))


@torch.library.custom_op("tests::windows", mutates_args=())
def windows(source: torch.Tensor, index: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return ends[0].lerp(ends[1], source[index] / 255) if len(ends) else source[index]


windows.register_fake(lambda source, index, ends: ends.new_empty(len(index), source.shape[1]))


@pytest.mark.parametrize(("start", "in_bytes"), [(0, True), (12, True), (12, False)])
def test_windows_are_cut_from_the_bytes_where_the_floats_are_only_scaled_bytes(start, in_bytes):
    def patches(pixels, index):
        images = (pixels / 255 if in_bytes else (pixels / 255).square())[:, start:] - 0.5
        return windows(images.as_strided((images.numel() - 5, 6), (1, 1)), index, torch.empty(0))

    operands = torch.randint(256, (3, 48), dtype=torch.uint8), torch.tensor([0, 33, 70, 102])
    graph, cut = trace(patches, operands), torch.ops.tests.windows.default
    narrow_windows(graph, cut)
    torch.testing.assert_close(graph(*operands), patches(*operands), atol=2e-7, rtol=0)
    (node,) = trace(graph, operands).graph.find_nodes(op="call_function", target=cut)
    assert node.args[0].meta["val"].dtype == (torch.uint8 if in_bytes else torch.float32)


@pytest.mark.parametrize(("version", "flags"), [("Apple clang 17", " -Xclang -fopenmp "), ("g++ 12", "=2 -fopenmp ")])
def test_each_compiler_gets_openmp_in_the_form_that_it_takes(tmp_path, version, flags):
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\necho {version}\necho "$@" > {tmp_path}/arguments\ntouch {tmp_path}/product.o\n')
    compiler.chmod(0o755)
    product.build(str(compiler), tmp_path, threads=2)
    assert flags in (tmp_path / "arguments").read_text()
