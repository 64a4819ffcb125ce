"""Leaves out the columns that nothing reads, of a matrix product or of a concatenation, and moves that nothing needs.

The actor's loss needs the critics' gradient by the action, but autograd works out that by the features too. And a
batch joins its images to its numbers, in floats, only for the networks to take them apart again.
"""

import operator
from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node

aten = torch.ops.aten

_SCALINGS = aten.div.Tensor, aten.sub.Tensor
_MOVES = (
    *(aten.view.default, aten.permute.default, aten.as_strided.default, aten.clone.default, aten.alias.default),
    *(aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, operator.getitem),
)


def narrow_products(module: GraphModule, product: Callable[..., object]) -> None:
    """Where only a slice of the columns of `product(left, right)` is read, take that slice of `right` instead."""
    graph = module.graph
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=product):
        path = [node]
        while len(path[-1].users) == 1 and _keeps_columns(user := next(iter(path[-1].users)), path[-1]):
            path.append(user)
        cut, *others = path[-1].users
        if others or cut.target is not aten.slice.Tensor or len(cut.args) < 4 or not _is_last(cut.args[1], path[-1]):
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
    """Where `product(left, right)` is only copied in transposed order, as an ensemble's gradients are, swap the two."""
    graph = module.graph
    for copy in graph.find_nodes(op="call_function", target=aten.clone.default):
        turned = copy.args[0]
        if turned.target is not aten.permute.default or list(turned.args[1]) != [0, 2, 1]:
            continue
        node = turned.args[0]
        while node.target is aten.view.default and _shape(node) == _shape(node.args[0]) and len(node.users) == 1:
            node = node.args[0]
        if node.target is product and len(node.users) == len(turned.users) == 1 and copy.meta["val"].is_contiguous():
            with graph.inserting_before(copy):
                operands = [graph.call_function(aten.permute.default, (one, [0, 2, 1])) for one in node.args[::-1]]
                copy.update_arg(0, graph.call_function(product, tuple(operands)))
    graph.eliminate_dead_code()
    module.recompile()


def narrow_concatenations(module: GraphModule) -> None:
    """Where columns are cut from one piece of a concatenation, or from some of its rows, cut them from that piece."""
    graph = module.graph
    for cut in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        joined, rows = cut.args[0], None
        if joined.target is operator.getitem and joined.args[0].target is aten.split.Tensor:
            (joined, count, *along), index = joined.args[0].args, joined.args[1]
            rows = 0, index * count, (index + 1) * count
            if any(along):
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
    """Where `windows(source, index, ends)` is cut from scaled bytes, cut it from the bytes, and scale their ends."""
    graph = module.graph
    for cut in graph.find_nodes(op="call_function", target=windows):
        path, source = list[Node](), cut.args[0]
        while source.target in (*_MOVES, *_SCALINGS) and len(source.all_input_nodes) == 1 and not _is_bytes(source):
            path.insert(0, source)
            source = source.args[0]
        if not (path and _is_bytes(source)):
            continue
        with graph.inserting_before(cut):
            ends = graph.call_function(aten.arange.start_step, (0, 256, 255))
            for step in path:
                if step.target in _SCALINGS:
                    ends = graph.call_function(step.target, (ends, *step.args[1:]), step.kwargs)
                    # A copy is laid out as the scaled numbers were, and `as_strided` relies on that.
                    source = graph.call_function(aten.clone.default, (source,))
                else:
                    source = graph.create_node(step.op, step.target, (source, *step.args[1:]), step.kwargs)
        cut.args = source, cut.args[1], ends
    graph.eliminate_dead_code()
    module.recompile()


def _is_bytes(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.uint8


def _keeps_columns(node: Node, source: Node) -> bool:
    if node.target is aten.sum.dim_IntList:
        dimensions = node.args[1]
        return isinstance(dimensions, list) and bool(dimensions) and not any(_is_last(d, source) for d in dimensions)
    return node.target is aten.view.default and _shape(node)[-1:] == _shape(source)[-1:]


def _is_last(dimension: object, node: Node) -> bool:
    return dimension in (-1, len(_shape(node)) - 1)


def _shape(node: Node) -> torch.Size:
    shape: torch.Size = node.meta["val"].shape
    return shape
