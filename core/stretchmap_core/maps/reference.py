"""Asks the format's own runtime, such as onnxruntime, what a map should give, so that our graph can be checked."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from stretchmap_core.graph.program import Program
from stretchmap_core.maps.cut import POINT, Cut
from stretchmap_core.maps.ends import final_squasher
from stretchmap_core.maps.map import Map, Samples
from stretchmap_core.maps.padding import MASK
from stretchmap_core.models.model import Reference, ReferenceUnavailableError
from stretchmap_core.outputs.pooling import pooled_values
from stretchmap_core.spec.errors import StretchmapError

# A sigmoid is within 1% of 0 or 1 beyond this logit.
_SATURATED = 4.6


@dataclass(frozen=True)
class ReferenceOutput:
    """The runtime's answer at one point."""

    expected: Tensor
    """The runtime's output, flat."""
    ours: Tensor | None
    """What to compare it with, when the runtime could not be asked about the very point and tensor."""


class MapReference:
    """Runs the original model in its own runtime, and picks out the tensor that a map ends at."""

    def __init__(self, declared: Map, sample: Samples) -> None:
        """`declared` is the map with the batch size that the file declares, and `sample` the point it was made on."""
        self._declared, self._sample = declared, sample
        self._references: dict[tuple[str, ...], Reference] = {}
        self._of_logits: dict[str, MapReference] = {}

    @property
    def runtime(self) -> str:
        return self._declared.model.runtime

    @property
    def repeatable(self) -> bool:
        """Whether two runs must agree.

        They need not with `"at": "map_input"`. A runtime cannot start in the middle of a model, so it also runs the
        earlier layers, which may sample, as a VAE's encoder does.
        """
        return self._declared.selection.blank is None

    @property
    def compared_tensor(self) -> str:
        """What is compared, in words."""
        where = "" if self.repeatable else f", at a value of {self.map.first.input!r} that the model itself produces"
        confident = ", or its logits where their sigmoid is saturated," * bool(self._of_logits)
        own = self.map.selection
        steps = " and ".join(["pooled"] * bool(own.pool) + ["normalised"] * own.normalize)
        return f"{self.map.first.output!r}{f' ({steps})' * bool(steps)}{where}{confident}"

    def ask(self, sample: Samples) -> ReferenceOutput:
        """Return the runtime's output at one point, or raise `ReferenceUnavailableError` if it cannot give one."""
        if name := self._saturated_logits(sample):
            if name not in self._of_logits:
                own = self._declared
                shorter = Map(own.model, replace(own.selection, output=name), self._sample, own.dtype)
                self._of_logits[name] = MapReference(shorter, self._sample)
            other = self._of_logits[name]
            found = other._ask(sample)
            return replace(found, ours=other._declared.evaluate(sample)) if found.ours is None else found
        return self._ask(sample)

    def output(self, sample: Samples, start: Tensor | None = None) -> Tensor:
        """The runtime's flat output of `self.map` at one point, or raise `ReferenceUnavailableError`.

        `start` takes the place of the map's input, if that is an inner tensor. Unlike `ask`, this holds for that very
        input and computes little of ours, so it can be called for every point.
        """
        made, trimmed, feeds = self.map.first, self.map.trimmed(sample), self.map.model_feeds(sample)
        made, mask = self.map.cut_at(sample) if made.branch.expected else made, trimmed.get(MASK)
        if (given := trimmed.get(POINT, start)) is None:
            return self._as_output(made, self._up_to(made)(feeds)[0], mask)
        whole = self._named(made.input)(feeds)[0].clone()
        own, axis = made.input_copies.first(whole), made.token_axes[0]
        if given.numel() == own.numel() or mask is None or axis is None:
            own.copy_(given.reshape(own.shape))
        else:
            shape = [-1 if at == axis else size for at, size in enumerate(own.shape)]
            own.index_copy_(axis, mask[0].nonzero()[:, 0], given.reshape(shape).to(own.dtype))
        return self._as_output(made, self._up_to(made, made.input)(feeds | {made.input: whole})[1], mask)

    def _saturated_logits(self, sample: Samples) -> str | None:
        """The name of the logits, if the map ends in sigmoids and all are near 0 or 1 at this point.

        onnxruntime's sigmoid is good to 1e-7 in absolute terms, so a small probability has no digits to compare.
        """
        branch, _, arguments = next(self._declared.split(sample))
        function = branch.function
        squasher = final_squasher(function.inputs[0], function.outputs[0])
        if squasher is None or squasher.target is not torch.ops.aten.sigmoid.default:
            return None
        (logits,) = squasher.all_input_nodes
        if not (names := logits.meta.get("names")) or logits is function.inputs[0]:
            return None
        (values,) = Program.between(function.inputs, [logits])(*(each[0] for each in arguments))
        return str(next(iter(names))) if (values.abs() > _SATURATED).all() else None

    def _ask(self, sample: Samples) -> ReferenceOutput:
        # An alias may mean another tensor on another branch.
        made = self.map.cut_at(sample) if self.repeatable else self.map.first
        values = self._reference(made)(self.map.model_feeds(sample))
        if not self.repeatable:
            # No runtime starts in the middle of a model, so we go to the point where it has been.
            sample = {**sample, POINT: made.input_copies.first(values[0]).to(self.map.dtype)[None]}
        direct = self.repeatable and self.map is self._declared
        expected = self._as_output(made, values[-1], self.map.trimmed(sample).get(MASK))
        return ReferenceOutput(expected, None if direct else self.map.evaluate(sample))

    def change_by_padding(self, sample: Samples) -> float | None:
        """By what share the runtime's output changes if the point keeps its padding. None if that cannot be told."""
        try:
            made, own = self.map.cut_at(sample), self._ask(sample).expected.double()
            (values,) = self._reference(made)(self.map.model_feeds({n: x for n, x in sample.items() if n != MASK}))
        except ReferenceUnavailableError:
            return None
        # Nothing says which of a sound's frames come from padding.
        if (axis := made.token_axes[1]) is not None and values.shape[axis] != sample[MASK].shape[1]:
            return None
        padded = self._as_output(made, values, sample[MASK])
        return float((padded - own).norm() / own.norm()) if padded.shape == own.shape else None

    def _as_output(self, made: Cut, values: Tensor, mask: Tensor | None) -> Tensor:
        """Make the map's flat output of the runtime's tensor. `mask` is [1, positions that it was run on]."""
        values, axis, selection = made.output_copies.first(values), made.token_axes[1], self.map.selection
        if mask is not None and made.masks_output and axis is not None:
            values = values.movedim(axis, 0)[mask[0]].movedim(0, axis)
        return pooled_values(values, selection.pool, axis, selection.normalize).flatten()

    @cached_property
    def map(self) -> Map:
        """The map whose output the runtime is asked for."""
        declared = self._declared
        if not declared.first.output.startswith("@"):
            return declared
        # The tensor lies inside one of the file's operators. The model's output is computed from it.
        try:
            return Map(declared.model, replace(declared.selection, output=None), self._sample, declared.dtype)
        except StretchmapError:
            raise ReferenceUnavailableError(f"the file has no name for {declared.first.output}") from None

    def _reference(self, made: Cut) -> Reference:
        return self._up_to(made) if self.repeatable else self._up_to(made, made.input)

    def _up_to(self, made: Cut, *before: str) -> Reference:
        """Gives the tensors `before`, and then the map's output."""
        if (spread := self._declared.selection.spread) is None:
            return self._named(*before, made.output)
        apart = self._named(*before, made.output, spread)

        def together(feeds: Samples) -> list[Tensor]:
            *rest, means, spreads = apart(feeds)
            return [*rest, torch.stack([means, spreads.expand_as(means)], -1)]

        return together

    def _named(self, *names: str) -> Reference:
        if unnamed := [name for name in names if name.startswith("@")]:
            raise ReferenceUnavailableError(f"the file has no name for {unnamed[0]}")
        if names not in self._references:
            self._references[names] = self.map.model.reference(names)
        return self._references[names]
