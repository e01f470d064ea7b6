"""The one graph form: functional aten operators on a single sample, in a `torch.fx.Graph`.

Every node's `meta` holds `example` (a tensor, or a sequence of them, of the right shape and type) and `scopes`.
Whatever does not depend on the inputs is folded into a `get_attr` node, whose example is its value.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

# Functions to run in place of some operators, or of single nodes, with the same arguments.
Instead = Mapping[Any, Callable[..., Any]]

aten = torch.ops.aten

# These only move or repeat the entries of their first argument.
REARRANGING = {aten.reshape, aten.expand, aten.permute, aten.transpose, aten.t, aten.squeeze, aten.unsqueeze}
# Elementwise, but not tagged so by every version of torch.
_UNTAGGED = {aten.hardswish, aten.leaky_relu, aten.log_sigmoid_forward}


def example(node: Node) -> Tensor:
    value: Tensor = node.meta["example"]
    return value


def examples(node: Node) -> list[Tensor]:
    """The tensors that a node gives: one, or several for an operator such as `split`."""
    value = node.meta["example"]
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Tensor)]


def is_constant(node: object) -> bool:
    return isinstance(node, Node) and node.op == "get_attr"


def is_real(node: Node) -> bool:
    """Whether a derivative can pass through the node's value."""
    return any(each.is_floating_point() or each.is_complex() for each in examples(node))


def packet_of(node: Node) -> Any:
    """The node's operator without its overload, such as `aten.add`; None for any other node."""
    return getattr(node.target, "overloadpacket", None)


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or packet_of(node) in _UNTAGGED


def is_view(node: Node) -> bool:
    """Whether the node only shows entries of its input, or picks one of its input's several results."""
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def computed_inputs(node: Node) -> list[Node]:
    """The node's distinct inputs that are not constants."""
    return [each for each in node.all_input_nodes if not is_constant(each)]


def scope_of(node: Node, kind: str) -> int | None:
    """Which use of the scope `kind` the node was recorded in, if any."""
    use: int | None = node.meta["scopes"].get(kind)
    return use


def add_node(graph: Graph, op: str, target: Any, args: Sequence[Any], value: Any, **kwargs: Any) -> Node:
    node = graph.create_node(op, target, tuple(args), kwargs)
    node.meta.update(example=value, scopes={})
    return node


def appended(operator: Any, *arguments: Any, **options: Any) -> Node:
    """Add an operator to the graph of its arguments, at that graph's place for new nodes."""
    nodes: list[Node] = []
    map_arg(arguments, nodes.append)
    blanks = map_arg(arguments, lambda node: example(node) if is_constant(node) else _zeros(node))
    return add_node(nodes[0].graph, "call_function", operator, arguments, operator(*blanks, **options), **options)


def _zeros(node: Node) -> Tensor:
    return torch.zeros(example(node).shape, dtype=example(node).dtype)


def ancestors(nodes: Iterable[Node], stop: Collection[Node] = ()) -> set[Node]:
    """The nodes and all that they are computed from, going no further back than `stop`."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            if node not in stop:
                pending.extend(node.all_input_nodes)
    return found


def descendants(nodes: Iterable[Node], passes: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """The nodes and all that is computed from them through nodes that `passes` accepts."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending.extend(user for user in node.users if user.op != "output" and passes(user))
    return found


class Program:
    """A graph that can be called, also under `vmap`, `jvp` and `vjp`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self.steps = [node for node in graph.nodes if node.op == "call_function"]
        self.outputs: list[Node] = list(cast(Any, graph.output_node().args[0]))
        self._constants = {node: example(node) for node in graph.nodes if is_constant(node)}
        last_use = {operand: node for node in self.steps for operand in node.all_input_nodes}
        self.spent: dict[Node, list[Node]] = {node: [] for node in self.steps}
        for operand, node in last_use.items():
            if operand not in self.outputs:
                self.spent[node].append(operand)

    @classmethod
    def between(cls, inputs: Sequence[Node], outputs: Sequence[Node]) -> "Program":
        """The part of a graph that computes `outputs` from `inputs`, with all else pruned."""
        graph = Graph()
        copies = {
            node: add_node(graph, "placeholder", f"input_{index}", (), _hollow(node))
            for index, node in enumerate(inputs)
        }
        needed = ancestors(outputs, stop=set(inputs))
        for node in outputs[0].graph.nodes:
            if node in needed and node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta["example"] = example(node) if is_constant(node) else _hollow(node)
        graph.output([copies[node] for node in outputs])
        return cls(graph)

    def copy(self) -> "Program":
        """Return a copy whose graph may be edited.

        Copy that again afterwards, to take in the edits and drop unused nodes.
        """
        return self.between(self.inputs, cast(Any, self.graph.output_node().args[0]))

    def to(
        self, device: torch.device, dtype: torch.dtype, shared: Callable[[Tensor], Tensor] | None = None
    ) -> "Program":
        """The same program with every floating-point constant and cast in `dtype`, on `device`.

        `shared` may give an equal tensor in place of each constant, so that several programs hold one copy.
        """

        def moved(value: Any) -> Any:
            if isinstance(value, Tensor):
                value = _converted(value, value.device if value.is_meta else device, dtype)
                return shared(value) if shared else value
            if isinstance(value, torch.dtype):
                return in_precision(value, dtype)
            return device if isinstance(value, torch.device) else value

        graph = Graph()
        copies: dict[Node, Node] = {}
        for node in self.graph.nodes:
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op != "output":
                copy.args, copy.kwargs = map_aggregate(copy.args, moved), map_aggregate(copy.kwargs, moved)
                copy.meta["example"] = map_aggregate(example(node), moved)
        return Program(graph)

    def same_as(self, other: "Program") -> bool:
        """Whether the two run the same operators with the same numbers."""
        if str(self.graph) != str(other.graph):
            return False
        pairs = zip(self._constants.values(), other._constants.values(), strict=True)
        return all(a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all()) for a, b in pairs)

    def __call__(
        self,
        *inputs: Tensor,
        instead: Instead | None = None,
        watch: Callable[[Node, Any, Any, Any], None] | None = None,
    ) -> list[Tensor]:
        """Run on one sample. `watch` is shown each step, with its arguments, its keyword arguments and its result."""
        values: dict[Node, Any] = {**self._constants, **dict(zip(self.inputs, inputs, strict=True))}
        for node in self.steps:
            args, kwargs = map_arg(node.args, values.__getitem__), map_arg(node.kwargs, values.__getitem__)
            values[node] = run_operator(node, args, kwargs, instead)
            if watch:
                watch(node, args, kwargs, values[node])
            for operand in self.spent[node]:
                del values[operand]
        return [values[node] for node in self.outputs]


def run_operator(node: Node, args: Any, kwargs: Any, instead: Instead | None) -> Any:
    """An error that is raised straight from here is the model's own."""
    function: Any = instead.get(node) or instead.get(node.target, node.target) if instead else node.target
    return function(*args, **kwargs)


def _hollow(node: Node) -> Any:
    """The node's example without its values, which would otherwise stay in memory with the program."""
    return map_aggregate(
        example(node),
        lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta") if isinstance(each, Tensor) else each,
    )


def in_precision(dtype: torch.dtype, working: torch.dtype) -> torch.dtype:
    """Return the type that stands for `dtype` when floats are computed in `working`. Integers stay as they are."""
    return working if dtype.is_floating_point else working.to_complex() if dtype.is_complex else dtype


def _converted(value: Tensor, device: torch.device, working: torch.dtype) -> Tensor:
    # A broadcast constant is converted once, not once for each repeat.
    compact = value[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in value.stride())]
    return compact.to(device, in_precision(value.dtype, working)).expand(value.shape)
