"""Runs a program, and notes on the way whether any of its operators lies exactly on a switch."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from stretchmap_core.graph.layers import PRODUCTS
from stretchmap_core.graph.program import (
    Instead,
    Program,
    computed_inputs,
    descendants,
    example,
    is_pointwise,
    is_real,
    is_view,
    packet_of,
)
from stretchmap_core.kernels.kinks.ties import Rule, rule_for

aten = torch.ops.aten

_POOLS = {aten.max_pool2d, aten.max_pool2d_with_indices, aten.max_pool3d, aten.max_pool3d_with_indices, aten.amax}
_POOLS |= {aten.adaptive_max_pool2d, aten.adaptive_max_pool3d, aten.max}
_CLAMPS = {aten.hardtanh, aten.clamp, aten.clamp_min}
_ACTIVATIONS = _CLAMPS | {aten.relu, aten.leaky_relu, aten.elu, aten.hardswish, aten.hardsigmoid, aten.gt, aten.lt}
_AT_ZERO = {aten.relu, aten.leaky_relu, aten.elu}
# An entry that a ReLU holds at zero stays a known constant through these.
_CARRIERS = {aten.cat, aten.constant_pad_nd, aten.clone, aten._to_copy, aten.neg, aten.maximum} | _POOLS
_ARITHMETIC = {aten.add, aten.sub, aten.mul, aten.div}
# These switch only at single points, or at the edge of their domain.
_WITHOUT_CREASES = {aten.sqrt, aten.pow, aten.norm, aten.linalg_vector_norm, aten.hypot, aten.std, aten.std_mean}
_WITHOUT_CREASES |= {aten.xlogy, aten.acos, aten.asin, aten.acosh, aten.isnan, aten.nan_to_num, aten.eq, aten.ne}
_FAR = 1e30
_OnDevice = Callable[[torch.device], tuple[Tensor, ...]]


@dataclass(frozen=True)
class _Switch:
    rule: Rule
    is_plain: bool


class Switches:
    """The switches of a program that depend on its first input.

    A *plain* switch is a max-pool, or the only switch in a weight layer's activation. Autograd's value there is one
    of the sides. Such switches are also the ones that rounding hits by chance, since they are so many.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        moving = descendants(program.inputs[:1])
        rules = {
            node: rule
            for node in program.steps
            if any(each in moving and is_real(each) for each in _operands(node)) and (rule := rule_for(node))
        }
        plain = _plain(program, rules)
        self._switches = {node: _Switch(rule, node in plain) for node, rule in rules.items()}
        self._resting = _resting_values(program, rules)
        self.all_plain = len(plain) == len(rules)
        self.has_creases = any(packet_of(node) not in _WITHOUT_CREASES for node in rules)
        """Whether the Jacobian may jump across whole surfaces, as it does at a ReLU."""

    def rests(self, node: Node) -> bool:
        """Whether some of the node's ties do not count, since an earlier clamp holds those entries constant."""
        return node in self._resting

    def mask(self, node: Node, args: Any, kwargs: Any, result: Any, batched: bool = False) -> Tensor | None:
        """For one run of an operator, a mask that is true somewhere if an entry lies on its switch.

        It is None for an operator without one. With `batched`, an elementwise operator was run on a whole batch. The
        mask then has the batch's shape, or may be None if it is false everywhere.
        """
        if (switch := self._switches.get(node)) is None:
            return None
        args, kwargs, result = map_aggregate((args, kwargs, result), _detached)
        if packet_of(node) in _AT_ZERO and not self.rests(node):
            # Several times quicker than torch's comparison, and these are most of a network's switches.
            if batched and args[0].is_cpu and not (args[0].numpy() == 0).any():
                return None
            if switch.is_plain and not batched:
                lies_on_it: Tensor = args[0].abs().amin() == 0
                return lies_on_it
        mask = switch.rule(result, *args, **kwargs)
        for value in self._resting[node](mask.device) if self.rests(node) else ():
            mask = mask & (_first(result if packet_of(node) in _POOLS else args[0]) != value)
        return mask

    def masks(self, *inputs: Tensor, instead: Instead | None = None) -> tuple[list[Tensor], list[Tensor]]:
        """The program's outputs at one point, and the mask of each switch."""
        masks = []

        def watch(node: Node, args: Any, kwargs: Any, result: Any) -> None:
            if (mask := self.mask(node, args, kwargs, result)) is not None:
                masks.append(mask)

        return self._program(*inputs, instead=instead, watch=watch), masks

    def run(self, *inputs: Tensor, instead: Instead | None = None) -> tuple[list[Tensor], Tensor]:
        """The program's outputs at one point, and whether that touches a switch."""
        outputs, masks = self.masks(*inputs, instead=instead)
        never = torch.zeros((), dtype=torch.bool, device=inputs[0].device)
        return outputs, torch.stack([mask.any() for mask in masks]).any() if masks else never

    def count(self, *inputs: Tensor, instead: Instead | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The flat output at one point, whether that touches a plain switch, and how many entries touch the others."""
        outputs, masks = self.masks(*inputs, instead=instead)
        plain, others = (torch.zeros((), dtype=kind, device=inputs[0].device) for kind in (torch.bool, torch.int64))
        for switch, mask in zip(self._switches.values(), masks, strict=True):
            plain, others = (plain | mask.any(), others) if switch.is_plain else (plain, others + mask.sum())
        return outputs[0].flatten(), (plain, others)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _first(value: Any) -> Tensor:
    found: Tensor = value if isinstance(value, Tensor) else value[0]
    return found


def _operands(node: Node) -> list[Node]:
    """The inputs whose values can put the node on its switch."""
    if packet_of(node) in (aten.grid_sampler_2d, aten.grid_sampler_3d):
        return [each for each in node.args[1:2] if isinstance(each, Node)]
    return node.all_input_nodes


def _plain(program: Program, rules: Mapping[Node, Rule]) -> set[Node]:
    # An activation starts at the last node that mixes entries or tensors. A switch starts a new one.
    starts = {node: node for node in program.inputs}
    for node in program.steps:
        operands = {each if each in rules and is_real(each) else starts[each] for each in computed_inputs(node)}
        starts[node] = operands.pop() if len(operands) == 1 and (is_pointwise(node) or is_view(node)) else node
    sharing = Counter(starts[node] for node in rules)
    after_a_layer = descendants(node for node in program.steps if node.target in PRODUCTS)
    return {
        node
        for node in rules
        if packet_of(node) in _POOLS
        or (packet_of(node) in _ACTIVATIONS and node in after_a_layer and sharing[starts[node]] == 1)
    }


def _resting_values(program: Program, rules: Mapping[Node, Rule]) -> dict[Node, _OnDevice]:
    """Nearly every image has windows of dead ReLUs for a max-pool. Those ties must not cost a second look.

    An entry at such a value is constant near the point, unless the ReLU itself is on its switch, and that is noted.
    """
    found: dict[Node, _OnDevice] = {}
    flat: dict[Node, set[Node]] = {}
    for node in program.steps:
        packet, computed = packet_of(node), computed_inputs(node)
        is_fed = bool(computed) and all(each in flat for each in computed)
        if is_fed and node in rules and (packet in _POOLS or (is_pointwise(node) and node.args[0] in flat)):
            clamps = sorted(set().union(*(flat[each] for each in computed)))
            end = node if packet in _POOLS else computed[0]
            found[node] = cache(partial(_at_the_ends, clamps, end))
        if node in rules and len(computed) == 1 and (packet is aten.relu or packet in _CLAMPS):
            flat[node] = {node}
        elif is_fed and (packet in _CARRIERS or is_view(node) or (packet in _ARITHMETIC and len(computed) == 1)):
            flat[node] = set().union(*(flat[each] for each in computed))
    return found


def _at_the_ends(clamps: list[Node], end: Node, device: torch.device) -> tuple[Tensor, ...]:
    """The values of `end` when all the `clamps` that it is computed from are at their lower, or their upper, bound."""
    operands, values = list(dict.fromkeys(computed_inputs(clamp)[0] for clamp in clamps)), []
    part = Program.between(operands, [end])
    for far in (-_FAR, _FAR) if any(clamp.target is not aten.relu.default for clamp in clamps) else (-_FAR,):
        inputs = [torch.full(example(each).shape, far, dtype=example(each).dtype, device=device) for each in operands]
        values.append(_first(part(*inputs)[0]))
    return tuple(values)
