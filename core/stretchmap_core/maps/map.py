"""The function that an analysis is about: the part of a model from one tensor to another, on one sample."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.failures import is_gpu_failure, is_out_of_memory
from stretchmap_core.graph.program import Program, example
from stretchmap_core.graph.sharing import SharedConstants
from stretchmap_core.maps.assumptions import about_input, about_output, about_pooled_axis
from stretchmap_core.maps.cut import POINT, Copies, Cut, cut
from stretchmap_core.maps.edges import BRANCH_EDGE, on_an_edge
from stretchmap_core.maps.ends import End, find, find_ends
from stretchmap_core.maps.kept_cuts import KEPT_BRANCHES, KeptCuts, Length
from stretchmap_core.maps.model_capture import ModelRunError, capture_failure, capture_model
from stretchmap_core.maps.padding import MASK, Padding, Tokens
from stretchmap_core.maps.roles import is_cache, side_of
from stretchmap_core.models.layouts import Layout, altered, stand_in
from stretchmap_core.models.model import Model
from stretchmap_core.outputs.gaussian import beside_its_spread
from stretchmap_core.outputs.pooling import pooled
from stretchmap_core.spec.errors import Notice, StretchmapError
from stretchmap_core.spec.requests import Pool

# name -> [points, *sample]
Samples = Mapping[str, Tensor]
Rewrite = Callable[[Branch], Branch]


@dataclass(frozen=True)
class Selection:
    """Which map to take from a model, and how samples feed it."""

    fed: str
    """The model input that the points are for."""
    layouts: Mapping[str, Layout]
    """For `fed`, and for each other input that has values."""
    input: str | None = None
    output: str | None = None
    blank: Tensor | None = None
    """When the points are values of `input`: one sample of `fed`, which only lets the model be captured."""
    padding: Padding | None = None
    pool: Pool | None = None
    normalize: bool = False
    spread: str | None = None
    """For the gaussian metric: the tensor whose entries go beside those of `output`."""


class Map:
    """A function from one of a model's tensors to another, with a captured graph for each branch that points take.

    `first` is the branch of the point that it was made on. Others are captured when `split` meets a point that takes
    them, or has another length. A model that keeps state between calls, or loses a part of its derivative, is refused.
    """

    def __init__(self, model: Model, selection: Selection, sample: Samples, dtype: torch.dtype) -> None:
        """Capture the map on `sample`, which holds one point: the longest, where points differ in length."""
        self.model, self.selection, self.sample, self.dtype = model, selection, sample, dtype
        self.device = torch.device("cpu")
        self._shared = SharedConstants() if selection.padding else None
        self._longest: Cut | None = None
        sample = self.trimmed(sample)
        self.first = self._longest = self._moved(self._cut(sample, {}))
        notices = (*model.notices, *_about_half_precision(model, dtype), *self.first.notices)
        self.notices = {each.code: each for each in notices}
        self._cuts = KeptCuts()
        self._cuts.add(_length(sample), self.first)
        self._sound: list[Program] = []
        self._refuse_state(self.first, sample)
        self._refuse_lost_derivative(self.first, sample)

    @property
    def point_shape(self) -> tuple[int, ...]:
        """That of the map's input, with the masked positions that the model is run on."""
        return tuple(self.first.input_copies.first(self.first.start).shape)

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            self.device = device
            self._cuts = self._cuts.changed(self._moved)

    def split(self, samples: Samples, rewrite: Rewrite | None = None) -> Iterator[tuple[Branch, Tensor, list[Tensor]]]:
        """Group a batch of points by branch. Yield each branch, its points' positions, and its function's arguments.

        Where points differ in length, so do the branches' sizes. `rewrite` gives the form to yield a branch in.
        """
        return ((made.branch, positions, arguments) for made, positions, arguments in self._split(samples, rewrite))

    def cut_at(self, sample: Samples) -> Cut:
        """The branch that one point takes, with the names that its ends have there."""
        return next(self._split(sample))[0]

    def evaluate(self, sample: Samples) -> Tensor:
        """The flat output at one point."""
        branch, _, arguments = next(self.split(sample))
        return branch.function(*(each[0] for each in arguments))[0].flatten().cpu()

    def trimmed(self, sample: Samples) -> Samples:
        """One point without the padding that the model need not be run on."""
        padding = self.selection.padding
        return next(padding.groups(sample))[1] if padding and MASK in sample else sample

    def branch_feeds(self, sample: Samples) -> dict[str, Tensor]:
        """At one point, what `Branch.output_at` takes."""
        return self.model_feeds(sample) | ({MASK: self.trimmed(sample)[MASK][0]} if MASK in sample else {})

    def own_feeds(self, sample: Samples) -> dict[str, Tensor]:
        """At one point, what `Branch.arguments` takes: a batch of one, at the point's own length."""
        return self._feeds(self.trimmed(sample))

    def model_feeds(self, sample: Samples) -> dict[str, Tensor]:
        """At one point, a value for every input that the model cannot run without, at the point's own length."""
        fed, blank, layouts = self.selection.fed, self.selection.blank, self.selection.layouts
        given = {fed: sample[fed] if blank is None else blank, **self.trimmed(sample)}
        feeds = {name: layouts[name].feed(value)[0] for name, value in given.items() if name not in (POINT, MASK)}
        lacking = [port for port in self.model.inputs if port.name not in feeds and not port.optional]
        return feeds | {port.name: stand_in(port, feeds) for port in lacking}

    def _split(self, samples: Samples, rewrite: Rewrite | None = None) -> Iterator[tuple[Cut, Tensor, list[Tensor]]]:
        if self.selection.padding is None:
            yield from self._split_one_length(samples, rewrite)
            return
        for rows, part in self.selection.padding.groups(samples):
            for made, positions, arguments in self._split_one_length(part, rewrite):
                yield made, rows.to(self.device)[positions], arguments

    def _split_one_length(
        self, samples: Samples, rewrite: Rewrite | None
    ) -> Iterator[tuple[Cut, Tensor, list[Tensor]]]:
        feeds = self._feeds({name: value.to(self.device) for name, value in samples.items()})
        left = torch.arange(len(next(iter(samples.values()))), device=self.device)
        known = iter(self._cuts.of(_length(samples)))
        while True:
            kept = next(known, None)
            made = kept or self._new_cut({name: value[int(left[0]), None].cpu() for name, value in samples.items()})
            made = replace(made, branch=rewrite(made.branch)) if rewrite else made
            try:
                arguments, taken = made.branch.arguments(feeds)
            except (RuntimeError, IndexError) as error:
                # Some point takes another branch, or is one that the model rejects. A capture on it tells which.
                if is_out_of_memory(error) or is_gpu_failure(error):
                    raise
                if len(left) > 1:
                    yield from self._split_in_halves(samples, left, rewrite)
                    return
                if kept is None:
                    raise capture_failure(error, "a captured graph fails on its own point") from error
                continue
            # Rounding may differ between the capture and the batch, but this point was seen to take the branch.
            taken[0] |= kept is None
            is_in_doubt = BRANCH_EDGE.code not in self.notices and made.branch.expected and taken.any()
            if is_in_doubt and on_an_edge(made.branch, feeds, arguments[0])[taken].any():
                self.notices[BRANCH_EDGE.code] = BRANCH_EDGE
            if taken.all():
                yield made, left, arguments
                return
            if taken.any():
                yield made, left[taken], [each[taken] for each in arguments]
                left, feeds = left[~taken], {name: value[~taken] for name, value in feeds.items()}

    def _split_in_halves(
        self, samples: Samples, rows: Tensor, rewrite: Rewrite | None
    ) -> Iterator[tuple[Cut, Tensor, list[Tensor]]]:
        for half in rows.chunk(2):
            part = {name: value[half.to(value.device)] for name, value in samples.items()}
            for made, positions, arguments in self._split_one_length(part, rewrite):
                yield made, half[positions], arguments

    def _moved(self, made: Cut) -> Cut:
        if self.device.type == "cpu" and self._shared is None:
            return made
        return replace(made, branch=made.branch.to(self.device, self.dtype, self._shared))

    def _feeds(self, samples: Samples) -> dict[str, Tensor]:
        layouts = self.selection.layouts
        feeds = {name: value if name in (POINT, MASK) else layouts[name].feed(value) for name, value in samples.items()}
        if POINT in samples:
            copies = self.first.input_copies
            feeds[POINT] = torch.cat([samples[POINT].reshape(-1, *self.point_shape)] * copies.count, copies.axis + 1)
        return feeds

    def _cut(self, sample: Samples, overrides: Mapping[str, Tensor]) -> Cut:
        selection = self.selection
        trace = capture_model(self.model, self.model_feeds(sample), self.dtype, overrides)
        start, end = find_ends(trace, self.model, selection.fed, selection.input, selection.output)
        if overrides and (start.name not in overrides or start.name not in trace.names):
            raise _cannot_steer(start.name)
        layout = selection.layouts[selection.fed]
        is_fed = start.node is trace.inputs[selection.fed]
        copies = Copies(layout.batch_axis or 0, layout.copies) if is_fed else layout.copies
        assumed = list(about_input(trace, selection.fed, start)) if selection.input is None else []
        if selection.output in (None, "@logits", "@hidden"):
            assumed += about_output(trace, self.model, start, end, selection.output)
        if selection.spread is not None:
            spread = find(trace, self.model, selection.spread, start.node)
            end = End(beside_its_spread(end.node, spread.node, spread.name), end.name, is_alias=True)
        tokens = self._tokens(sample)
        made = cut(trace, start, end, copies, {*sample, POINT}, selection.blank is not None, tokens)
        function, axis = made.branch.function, made.token_axes[1]
        if selection.pool and not made.masks_output:
            assumed.append(about_pooled_axis(end.name, example(function.outputs[0]).shape, axis))
        branch = replace(made.branch, function=pooled(function, selection.pool, axis, selection.normalize))
        return replace(made, branch=branch, notices=[*assumed, *made.notices])

    def _tokens(self, sample: Samples) -> Tokens:
        fed, blank = self.selection.fed, self.selection.blank
        mask, values = sample[MASK][0] if MASK in sample else None, sample[fed] if blank is None else blank
        count = None if values.is_floating_point() or values.ndim != 2 else values.shape[1]
        if mask is not None and (longest := self._longest):
            return Tokens(len(mask), mask, longest.masks_output, longest.token_axes)
        names = [port.name for port in self.model.inputs if not is_cache(port.name)]
        has_decoder = any("decoder" in side_of(name) - side_of(fed) for name in names)
        return Tokens(count if mask is None else len(mask), mask, not has_decoder, None)

    def _new_cut(self, sample: Samples) -> Cut:
        length, steers = _length(sample), POINT in sample and self.first.branch.expected
        try:
            made = self._cut(sample, {self.first.input: self._feeds(sample)[POINT][0]} if steers else {})
        except ModelRunError as error:
            raise failed_on_points(f"at a length of {length[0]:,}, {error}" if length else str(error)) from error
        alike = self._cuts.of(length)[:1]
        sizes = [(each.branch.input_dim, each.branch.output_dim) for each in (*alike, self.first)][:1]
        sizes.append((made.branch.input_dim, made.branch.output_dim))
        if sizes[0] != sizes[1] if alike else self.selection.pool and sizes[0][1] != sizes[1][1]:
            raise StretchmapError(
                "shape_mismatch",
                f"The map's input and output sizes are {sizes[0]} at one point and {sizes[1]} at another. "
                "Choose tensors whose sizes do not depend on the input's values.",
            )
        self.notices |= {each.code: each for each in made.notices if each.code not in self.notices}
        self._refuse_state(made, sample)
        self._refuse_lost_derivative(made, sample)
        made = self._moved(made)
        self._cuts.add(length, made)
        return made

    def _refuse_state(self, made: Cut, sample: Samples) -> None:
        """Refuse a model that answers differently after a call on other values. A mere scratch buffer passes."""
        if not (made.writes_constants or self.model.sets_attributes):
            return
        feeds, fed = self.model_feeds(sample), self.selection.fed
        given = {**self.branch_feeds(sample), POINT: made.start}
        before = made.branch.output_at(given).nan_to_num(0, 0, 0)
        with suppress(ModelRunError, StretchmapError):
            capture_model(self.model, {**feeds, fed: altered(feeds[fed])}, self.dtype)
        try:
            again = self._cut(sample, {made.input: made.start} if POINT in sample else {})
            after = again.branch.output_at(given).nan_to_num(0, 0, 0)
        except ModelRunError:
            after = None
        rounding = 16 * torch.finfo(self.dtype).eps * before.abs().max()
        if after is None or after.shape != before.shape or (after - before).abs().max() > rounding:
            raise StretchmapError(
                "nondeterministic_model",
                f"The model keeps state between calls, in a buffer or an attribute, and {made.output!r} depends on it: "
                "the same point gives another output after other points. Export the model with the state as an input "
                "and its next value as an output. `steps` then feeds it back.",
            )

    def _refuse_lost_derivative(self, made: Cut, sample: Samples) -> None:
        """A number read with `.item()` may choose a branch, but if it enters the arithmetic its derivative is lost.

        Then the captured graph changes with any nudge of the input; across the edge of a branch, only to one side.
        """
        function = made.branch.function
        if not made.reads_numbers or not made.start.isfinite().all() or any(map(function.same_as, self._sound)):
            return
        noise = torch.randn(made.start.shape, generator=torch.Generator().manual_seed(0), dtype=made.start.dtype)
        nudges = [{made.input: made.start + side * 1e-4 * noise * (made.start.abs() + 0.01)} for side in (1, -1)]
        if not any(self._same_after(nudge, sample, function) for nudge in nudges):
            raise StretchmapError(
                "not_differentiable",
                "The model turns a value that depends on its input into a Python number (.item(), float()) and "
                "computes with it, which loses that part of the derivative. Keep the value a tensor.",
            )
        self._sound = [function, *self._sound[:KEPT_BRANCHES]]

    def _same_after(self, nudge: Mapping[str, Tensor], sample: Samples, function: Program) -> bool:
        try:
            return self._cut(sample, nudge).branch.function.same_as(function)
        except ModelRunError:
            # The point lies on the edge of what the model accepts.
            return False


def _length(samples: Samples) -> Length:
    """That of points which all have the same."""
    return (samples[MASK].shape[1], int(samples[MASK][0].sum())) if MASK in samples else None


def _about_half_precision(model: Model, dtype: torch.dtype) -> Iterator[Notice]:
    used = {*model.float_types, *(port.dtype for port in model.inputs)}
    if halves := [each for each in (torch.bfloat16, torch.float16) if each in used]:
        names, working = (str(each).replace("torch.", "") for each in (" and ".join(map(str, halves)), dtype))
        yield Notice(
            "half_precision",
            f"The model uses {names}, and was analysed in {working} with the same weights. As deployed it also rounds "
            f"its activations, each by up to {torch.finfo(halves[0]).eps / 2:.2%}: the report leaves out that rounding "
            "and any overflow, and does not hold for changes of the input that are as small.",
        )


def _cannot_steer(name: str) -> StretchmapError:
    return StretchmapError(
        "unsupported_operator",
        f"The model branches on values computed from {name!r}, and cannot be made to follow them from there. "
        "Give another of the model's `tensors` as `input`, or export the part that starts there on its own.",
    )


def failed_on_points(cause: str) -> StretchmapError:
    return StretchmapError(
        "invalid_dataset",
        f"The model fails on some of the points: {cause}. Look for values it does not take, such as unknown token ids.",
    )
