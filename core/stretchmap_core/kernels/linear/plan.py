"""Cuts a graph into steps, each with the most specific rule that fits it."""

from collections import Counter

import torch
from torch.fx import Node

from stretchmap_core.graph.program import Program, descendants, example, is_constant, is_real, packet_of
from stretchmap_core.graph.rewriting import streamlined
from stretchmap_core.graph.saturation import FIRST_ORDER
from stretchmap_core.kernels.compiled.compiler import can_compile
from stretchmap_core.kernels.kinks.finite import finite_slopes
from stretchmap_core.kernels.kinks.switches import Switches
from stretchmap_core.kernels.linear import convolutions, layout, normalising, pooling, products
from stretchmap_core.kernels.linear.elementwise import elementwise, ends_of_runs, is_elementwise
from stretchmap_core.kernels.linear.general import general
from stretchmap_core.kernels.linear.steps import Context, Step

# Each has, by operator, a function that takes a node and returns its step, or None for a use that it does not cover.
_FAMILIES = (products, convolutions, pooling, normalising, layout)


class Plan:
    """A program as `steps`, by the node that each one makes, in an order in which they can be taken."""

    def __init__(
        self, function: Program, device: torch.device, points: int = 0, directions: int = 1, finite: bool = False
    ) -> None:
        """The job's `points`, and the `directions` that pass each, decide which loops are worth compiling.

        With `finite`, an infinite slope that the output does not depend on counts as zero. That is slower.
        """
        program = streamlined(function)
        self.inputs, self.outputs = program.inputs, program.outputs
        self._dtype, self._finite = example(self.inputs[0]).dtype, finite
        may_compile = device.type == "cpu" and self._dtype == torch.float32 and can_compile()
        self.context = Context(
            Switches(program),
            descendants(self.inputs[:1], is_real),
            finite_slopes(program) if finite else FIRST_ORDER,
            points if may_compile else 0,
            directions,
        )
        self._ends = ends_of_runs(program)
        # From the end, since a step may take in the operators before its own.
        needed, steps = set(self.outputs), {}
        for node in reversed(program.steps):
            if node in needed:
                steps[node] = self._step(node)
                needed.update(steps[node].operands)
        self.steps: dict[Node, Step] = dict(reversed(steps.items()))
        self.uses = Counter([*self.outputs, *(each for step in steps.values() for each in step.operands)])
        self.constants = {node: example(node) for node in needed if is_constant(node)}

    def _step(self, node: Node) -> Step:
        if self._finite:
            return general(node, self.context)
        if example(node).dtype == self._dtype:
            for family in _FAMILIES:
                make = family.MAKERS.get(packet_of(node) or node.target)
                step: Step | None = make and make(node, self.context)
                if step:
                    return step
        return elementwise(node, self._ends, self.context) if is_elementwise(node) else general(node, self.context)
