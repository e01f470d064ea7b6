"""Rewrites a program so that the kernels make fewer passes over their tangents."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from stretchmap_core.graph.folding import fold_scales
from stretchmap_core.graph.program import Program, add_node, ancestors, computed_inputs, example, is_constant, packet_of

aten = torch.ops.aten

_ARITHMETIC = {aten.add, aten.mul, aten.div, aten.erf}


def streamlined(program: Program) -> Program:
    """Return a program for the same function that is cheaper to differentiate."""
    edited = with_expm1(program)
    for erf in edited.graph.find_nodes(op="call_function", target=aten.erf.default):
        _restore_gelu(erf)
    for product in edited.graph.find_nodes(op="call_function", target=aten.bmm.default):
        _as_one_product(product)
    _unbind_selections(edited.graph)
    return fold_scales(edited)


def _restore_gelu(erf: Node) -> None:
    """ONNX files before opset 20 spell GELU out in five operators, in one of several orders. Its values tell it."""
    scaled = [each for each in erf.all_input_nodes[0].all_input_nodes if not is_constant(each)]
    # The file's float32 √2 makes another function in float64.
    if len(scaled) != 1 or example(erf).dtype != torch.float32 or example(scaled[0]).dtype != torch.float32:
        return
    x, end = scaled[0], erf
    while len(end.users) == 1 and _is_scalar_function(end := next(iter(end.users)), x):
        values = torch.linspace(-8, 8, 65)
        (spelt,) = Program.between([x], [end]).to(values.device, values.dtype)(values)
        if torch.allclose(spelt.flatten(), aten.gelu(values), rtol=1e-6, atol=1e-6):
            end.target, end.args, end.kwargs = aten.gelu.default, (x,), {}
            return


def with_expm1(program: Program) -> Program:
    """Return a copy of the program in which (exp x - 1) / x is written with expm1, an operator that ONNX lacks.

    Without it, the float32 slope is 0.1% off at x = 0.01, and far worse nearer to 0. Other uses of exp x - 1 stay as
    they are, since torch's slope of expm1 loses its digits where x is far below 0.
    """
    edited = program.copy()
    for exp in edited.graph.find_nodes(op="call_function", target=aten.exp.default):
        _restore_expm1(exp)
    return edited


def _restore_expm1(exp: Node) -> None:
    (x,) = exp.all_input_nodes
    for less in list(exp.users):
        if packet_of(less) is not aten.sub or less.args[0] is not exp or less.kwargs or not _is_one(less.args[1]):
            continue
        divisors = [each.args[1] for each in less.users if packet_of(each) is aten.div and each.args[0] is less]
        sources = {source for each in divisors if isinstance(each, Node) for source in (each, *computed_inputs(each))}
        is_alike = (example(less).shape, example(less).dtype) == (example(x).shape, example(x).dtype)
        if is_alike and sources & {x, *computed_inputs(x)}:
            less.target, less.args = aten.expm1.default, (x,)


def _is_one(value: object) -> bool:
    return is_constant(value) and bool((example(value) == 1).all()) if isinstance(value, Node) else value == 1


def _is_scalar_function(end: Node, x: Node) -> bool:
    between = ancestors([end], stop=[x]) - {x}
    is_arithmetic = all(
        example(node).numel() == 1 if is_constant(node) else packet_of(node) in _ARITHMETIC for node in between
    )
    return is_arithmetic and example(end).shape == example(x).shape


def _as_one_product(product: Node) -> None:
    """`matmul` repeats a weight for each step of a transposed sequence, and so makes many tiny products of one."""
    x, weight = product.args
    if not (isinstance(x, Node) and isinstance(weight, Node) and is_constant(weight)):
        return
    if example(weight).stride(0) or not example(weight).numel():
        return
    graph, rows = product.graph, example(x).flatten(0, 1)
    with graph.inserting_before(product):
        flat = add_node(graph, "call_function", aten.reshape.default, (x, list(rows.shape)), rows)
        matrix = add_node(graph, "get_attr", "single_weight", (), example(weight)[0])
        result = add_node(graph, "call_function", aten.mm.default, (flat, matrix), example(product).flatten(0, 1))
    product.target, product.args = aten.reshape.default, (result, list(example(product).shape))


def _unbind_selections(graph: Graph) -> None:
    """In reverse mode each `select` makes a whole tensor of zeros, and those are then added. `unbind` only stacks."""
    groups: defaultdict[tuple[Any, Any], list[Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.select.int):
        groups[node.args[0], node.args[1]].append(node)
    for (whole, axis), selections in groups.items():
        if len(selections) > 1:
            with graph.inserting_before(min(selections)):
                parts = add_node(graph, "call_function", aten.unbind.int, (whole, axis), example(whole).unbind(axis))
            for node in selections:
                node.target, node.args = operator.getitem, (parts, node.args[2])
