"""Rewrites of a traced graph that remove work whose result nothing reads.

For example, the actor's loss needs the critics' gradient with respect to the action only, but autograd also computes it
with respect to the features. And a batch joins its images to its numbers as floats, only for the networks to separate
them again. Each rewrite keeps the graph's outputs the same.
"""

import operator
from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node

aten = torch.ops.aten

_SCALINGS = aten.div.Tensor, aten.sub.Tensor
_REARRANGEMENTS = (
    *(aten.view.default, aten.permute.default, aten.as_strided.default, aten.clone.default, aten.alias.default),
    *(aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, operator.getitem),
)


def narrow_products(module: GraphModule, product: Callable[..., object]) -> None:
    """Rewrite `product(left, right)[..., columns]` as `product(left, right[..., columns])`.

    Views and sums may lie between the product and the slice, if they leave the columns alone.
    """
    graph = module.graph
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=product):
        path = [node]  # from the product to the slice
        while len(path[-1].users) == 1 and _keeps_columns(user := next(iter(path[-1].users)), path[-1]):
            path.append(user)
        cut, *other_users = path[-1].users
        is_slice = cut.target is aten.slice.Tensor and len(cut.args) >= 4
        if other_users or not is_slice or not _is_last_dimension(cut.args[1], path[-1]):
            continue
        with graph.inserting_before(node):
            node.update_arg(1, graph.call_function(aten.slice.Tensor, (node.args[1], -1, *cut.args[2:])))
        for step in path:
            if step.target is aten.view.default:
                step.update_arg(1, [*_shape(step)[:-1], _shape(cut)[-1]])
        cut.replace_all_uses_with(path[-1])
        graph.erase_node(cut)
    module.recompile()


def transpose_products(module: GraphModule, product: Callable[..., object]) -> None:
    """Rewrite a copy of `product(left, right).mT`, as in an ensemble's gradients, as `product(right.mT, left.mT)`."""
    graph = module.graph
    for copy in graph.find_nodes(op="call_function", target=aten.clone.default):
        transposed = copy.args[0]
        if transposed.target is not aten.permute.default or list(transposed.args[1]) != [0, 2, 1]:
            continue
        node = transposed.args[0]
        while node.target is aten.view.default and _shape(node) == _shape(node.args[0]) and len(node.users) == 1:
            node = node.args[0]
        if (
            node.target is product
            and len(node.users) == len(transposed.users) == 1
            and copy.meta["val"].is_contiguous()
        ):
            with graph.inserting_before(copy):
                operands = [
                    graph.call_function(aten.permute.default, (operand, [0, 2, 1])) for operand in node.args[::-1]
                ]
                copy.update_arg(0, graph.call_function(product, tuple(operands)))
    graph.eliminate_dead_code()
    module.recompile()


def narrow_concatenations(module: GraphModule) -> None:
    """Rewrite `cat(pieces, 1)[:, columns]` as a slice of one piece, if all those columns lie in that piece.

    The concatenation may first be split by rows, as a round's rows are split into batches.
    """
    graph = module.graph
    for cut in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        joined, rows = cut.args[0], None
        if joined.target is operator.getitem and joined.args[0].target is aten.split.Tensor:
            split, index = joined.args
            joined, count, *dimension = split.args
            rows = 0, index * count, (index + 1) * count  # the arguments of a slice
            if any(dimension):  # not a split by rows
                continue
        if joined.target is not aten.cat.default or joined.args[1:] != (1,) or cut.args[1] != 1 or len(cut.args) != 4:
            continue
        start, stop, _ = slice(*cut.args[2:]).indices(_shape(joined)[1])
        for piece in joined.args[0]:
            if 0 <= start < stop <= _shape(piece)[1] and piece.meta["val"].dtype == joined.meta["val"].dtype:
                with graph.inserting_before(cut):
                    cut.args = graph.call_function(aten.slice.Tensor, (piece, *rows)) if rows else piece, 1, start, stop
                break
            start, stop = start - _shape(piece)[1], stop - _shape(piece)[1]
    graph.eliminate_dead_code()
    module.recompile()


def narrow_windows(module: GraphModule, windows: Callable[..., object]) -> None:
    """Make `windows(source, index, ends)` read an image's bytes, if `source` is only those bytes moved and scaled.

    The kernel then scales each byte as it copies. `ends` tells the kernel what the bytes 0 and 255 become.
    """
    graph = module.graph
    for cut in graph.find_nodes(op="call_function", target=windows):
        path: list[Node] = []  # the operations from the bytes to the kernel
        source = cut.args[0]
        while (
            source.target in (*_REARRANGEMENTS, *_SCALINGS)
            and len(source.all_input_nodes) == 1
            and not _is_bytes(source)
        ):
            path.insert(0, source)
            source = source.args[0]
        if not (path and _is_bytes(source)):
            continue
        with graph.inserting_before(cut):
            ends = graph.call_function(aten.arange.start_step, (0, 256, 255))
            for step in path:
                if step.target in _SCALINGS:
                    ends = graph.call_function(step.target, (ends, *step.args[1:]), step.kwargs)
                    # A later `as_strided` relies on the memory layout of the scaled numbers, which a copy also has.
                    source = graph.call_function(aten.clone.default, (source,))
                else:
                    source = graph.create_node(step.op, step.target, (source, *step.args[1:]), step.kwargs)
        cut.args = source, cut.args[1], ends
    graph.eliminate_dead_code()
    module.recompile()


def _is_bytes(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.uint8


def _keeps_columns(node: Node, source: Node) -> bool:
    """Return whether `node` is a sum or a view of `source` that leaves the last dimension as it is."""
    if node.target is aten.sum.dim_IntList:
        dimensions = node.args[1]
        if not (isinstance(dimensions, list) and dimensions):  # a sum over everything
            return False
        return not any(_is_last_dimension(dimension, source) for dimension in dimensions)
    return node.target is aten.view.default and _shape(node)[-1:] == _shape(source)[-1:]


def _is_last_dimension(dimension: object, node: Node) -> bool:
    return dimension in (-1, len(_shape(node)) - 1)


def _shape(node: Node) -> torch.Size:
    shape: torch.Size = node.meta["val"].shape
    return shape
