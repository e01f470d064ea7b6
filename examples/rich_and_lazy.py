"""Trains tanh networks of many shapes on one task, and measures which of them learn features.

    python examples/rich_and_lazy.py FOLDER [--seeds 3] [--steps 2000]

It prints their tables, and writes pictures to FOLDER. docs/training.md has the main results.
"""

import argparse
import copy
import io
from dataclasses import dataclass, replace
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import torch
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from PIL import Image
from torch import nn

import stretchmap

POINTS, HELD_OUT, BATCH = 2000, 1000, 100
BOUNDS = [[-1.2, 1.2], [-1.2, 1.2]]
WIDTHS, DEPTHS, SCALED_WIDTHS, GAINS = [10, 50, 200], [1, 2, 4, 8, 12], [25, 100, 400], [0.25, 0.5, 1, 2, 4]
SCALINGS = {"NTK": "#1f5fa8", "mean-field": "#c8551b"}


@dataclass(frozen=True)
class Recipe:
    width: int
    depth: int
    """The number of hidden layers."""
    scaling: str = "standard"
    rate: float = 0.01

    def __str__(self):
        return f"{self.width} x {self.depth}"


DEEP, WIDE = Recipe(10, 12), Recipe(200, 2)
HASTY = replace(WIDE, rate=0.1)
MAPPED = [Recipe(*shape) for shape in product(WIDTHS, DEPTHS)]
SCALED = {name: [Recipe(width, 2, name, 0.2) for width in SCALED_WIDTHS] for name in SCALINGS}
SWEPT = [recipes[-1] for recipes in SCALED.values()]


class Scaled(nn.Module):
    """A dense layer whose weight is a factor times its parameter. It starts with variance 1/fan-in, times `shrink`²."""

    def __init__(self, inputs, outputs, scaling, shrink=1.0):
        super().__init__()
        spread = inputs**-0.5
        self.factor, self.shrink = (1.0 if scaling == "standard" else spread), shrink
        self.weight = nn.Parameter(torch.randn(outputs, inputs) * spread / self.factor)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return self.shrink * torch.addmm(self.bias, x, self.weight.T, alpha=self.factor)


def task(seed):
    """Points of [-1, 1]², labelled 1 outside the median radius, and that radius. The first `POINTS` are to train on."""
    points = np.random.default_rng(seed).uniform(-1, 1, (POINTS + HELD_OUT, 2)).astype(np.float32)
    radii = np.linalg.norm(points, axis=1)
    return points, (radii > np.median(radii)).astype(np.int64), float(np.median(radii))


def train(recipe, points, labels, seed, kept_steps):
    """Return a copy of the network after each of `kept_steps` of SGD with momentum, on tanh(output)'s error from ±1.

    Mean-field scaling divides the NTK network's output by √width and multiplies its learning rate by the width.
    """
    torch.manual_seed(seed)
    boost, steps = recipe.width if recipe.scaling == "mean-field" else 1, kept_steps[-1]
    sizes = [2, *[recipe.width] * recipe.depth]
    hidden = [each for pair in pairwise(sizes) for each in (Scaled(*pair, recipe.scaling), nn.Tanh())]
    network = nn.Sequential(*hidden, Scaled(recipe.width, 1, recipe.scaling, boost**-0.5))
    optimiser = torch.optim.SGD(network.parameters(), recipe.rate * boost, momentum=0.9, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    x, y = torch.from_numpy(points), torch.from_numpy(2.0 * labels - 1).float()[:, None]
    checkpoints = [copy.deepcopy(network)]
    for step, batch in enumerate(torch.randint(len(x), (steps, BATCH)), 1):
        optimiser.zero_grad()
        (nn.functional.mse_loss(network(x[batch]).tanh(), y[batch]) / 2).backward()
        optimiser.step()
        schedule.step()
        if step in kept_steps:
            checkpoints.append(copy.deepcopy(network))
    return checkpoints


def run(recipe, seed, steps):
    """Train one network, and return its training profile with whatever else the page shows of it."""
    points, labels, radius = task(seed)
    is_followed = recipe == DEEP and seed == 0
    kept_steps = [max(1, steps >> halvings) for halvings in range(7 * is_followed, -1, -1)]
    checkpoints = train(recipe, points[:POINTS], labels[:POINTS], seed, kept_steps)
    held_out = {"x": points[POINTS:], "y": labels[POINTS:]}

    profile = stretchmap.analyze(checkpoints, held_out, "training_profile", labels="y", output="@hidden")
    found = {"profile": profile.result, "last": profile.result.checkpoints[-1], "radius": radius}
    if is_followed:
        found["plot"] = profile.plots()["training.png"]
    if recipe in (DEEP, WIDE) or (recipe in MAPPED and seed == 0):
        grid = {"grid": {"bounds": BOUNDS, "resolution": 161, "dataset": held_out, "array": "x"}}
        field = stretchmap.analyze(checkpoints[-1], grid, labels="y", output="@hidden")
        found |= {"field": field.result, "ftle": field.samples["ftle"]}
    if recipe in SWEPT:
        grid = {"grid": {"bounds": BOUNDS, "resolution": 71}}
        sweep = stretchmap.analyze(checkpoints[-1], grid, "gain_sweep", gains=GAINS, output="@hidden")
        found |= {"sweep": sweep.result, "ftle": sweep.arrays["gains"]["ftle"]}
    return found


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, cells))} |")
    print()


def print_tables(found):
    def seeds(recipe, read, spec):
        return ", ".join("none" if (value := read(each)) is None else format(value, spec) for each in found[recipe])

    def compare(recipes, rows):
        titles = [f"{each}, {each.scaling}, rate {each.rate}" for each in recipes]
        print_table(["", *titles], [[name, *(seeds(each, *how) for each in recipes)] for name, how in rows.items()])

    profile = {
        "feature alignment": (lambda each: each["last"].feature_alignment, ".3f"),
        "kernel alignment": (lambda each: each["last"].kernel_alignment, ".2f"),
        "regime": (lambda each: each["profile"].regime, ""),
        "accuracy": (lambda each: each["last"].accuracy, ".3f"),
    }
    field = {
        "log-stretch variance": (lambda each: each["field"].ftle.log_stretch_variance, ".2g"),
        "ridge cells near the boundary": (lambda each: each["field"].alignment.ridge_boundary_share, ".0%"),
        "all cells near it": (lambda each: each["field"].alignment.ridge_boundary_chance, ".0%"),
    }
    compare([DEEP, WIDE], profile | field)
    compare([HASTY], profile)
    for name in ("feature alignment", "accuracy"):
        rows = [[width, *(seeds(Recipe(width, depth), *profile[name]) for depth in DEPTHS)] for width in WIDTHS]
        print_table([f"{name} at width", *(f"depth {depth}" for depth in DEPTHS)], rows)
    for recipes in SCALED.values():
        compare(recipes, profile)

    readers = {
        "mean λ": lambda gain: gain.ftle.exponent.mean,
        "log-stretch variance": lambda gain: gain.ftle.log_stretch_variance,
        "median anisotropy": lambda gain: gain.spectrum.anisotropy.p50,
    }
    rows = []
    for (name, read), recipe in product(readers.items(), SWEPT):
        means = np.mean([[read(gain) for gain in each["sweep"].gains] for each in found[recipe]], 0)
        rows.append([f"{name}, {recipe.scaling}", *(f"{value:.3g}" for value in means)])
    print_table(["", *(f"gain {gain:g}" for gain in GAINS)], rows)
    compare(SWEPT, {"critical gain": (lambda each: each["sweep"].critical_gain, ".3g")})


def alignments(runs, name="feature"):
    return np.array([getattr(each["last"], f"{name}_alignment") for each in runs], float)


def plot_regimes(found):
    figure = Figure(figsize=(6.4, 2.7), dpi=100, layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "hidden layers", "ylabel": "width"})
    values = np.reshape([alignments(found[recipe]) for recipe in MAPPED], (len(WIDTHS), len(DEPTHS), -1))
    colours = {"cmap": ListedColormap(["#f3b48f", "#eeeeee", "#a9c8ea"]), "norm": BoundaryNorm([0, 0.85, 0.95, 1], 3)}
    cells = axes.pcolormesh(values.mean(2), edgecolor="white", **colours)
    for row, column in np.ndindex(values.shape[:2]):
        own = values[row, column]
        axes.text(column + 0.5, row + 0.58, f"{own.mean():.2f}", ha="center", va="center", size=12)
        axes.text(column + 0.5, row + 0.25, f"{own.min():.2f} to {own.max():.2f}", ha="center", va="center", size=7.5)
    axes.set_xticks(np.arange(len(DEPTHS)) + 0.5, DEPTHS)
    axes.set_yticks(np.arange(len(WIDTHS)) + 0.5, WIDTHS)
    axes.set_title("Feature alignment after training: mean and range over seeds", size=10)
    figure.colorbar(cells, pad=0.02).set_ticks([0.425, 0.9, 0.975], labels=["rich", "intermediate", "lazy"])
    return figure


def plot_scalings(found):
    figure = Figure(figsize=(6.4, 2.6), dpi=100, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, name in zip(panels, ("feature", "kernel"), strict=True):
        for scaling, recipes in SCALED.items():
            values = [alignments(found[recipe], name) for recipe in recipes]
            axes.plot(SCALED_WIDTHS, values, "o-", color=SCALINGS[scaling], ms=3, lw=1)[0].set_label(scaling)
        axes.set(xscale="log", xlabel="width", ylabel=f"{name} alignment", ylim=(0, 1.04))
        axes.set_xticks(SCALED_WIDTHS, SCALED_WIDTHS)
        axes.set_xticks([], minor=True)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False, fontsize=9)
    return figure


def plot_fields(rows, titles, radius):
    """Draw each row's fields of ln s₁ about their means, on one scale, since λ itself shrinks with depth."""
    figure = Figure(figsize=(1.3 * len(titles) + 1.1, 1.3 * len(rows) + 0.3), dpi=100, layout="constrained")
    grid = figure.subplots(len(rows), len(titles), subplot_kw={"xticks": [], "yticks": []})
    turn = np.linspace(0, 2 * np.pi, 200)
    for panels, (name, fields) in zip(grid, rows.items(), strict=True):
        panels[0].set_ylabel(name)
        for axes, logs in zip(panels, fields, strict=True):
            square = (logs - np.nanmean(logs)).reshape(round(len(logs) ** 0.5), -1)
            image = axes.imshow(square, origin="lower", extent=np.ravel(BOUNDS), cmap="RdBu_r", vmin=-3, vmax=3)
            axes.plot(radius * np.cos(turn), radius * np.sin(turn), "--", color="black", linewidth=0.5)
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, size=10)
    figure.colorbar(image, ax=grid, label="ln s₁ minus its mean", shrink=0.8, extend="both", pad=0.02)
    return figure


def save_pictures(found, folder):
    first = {recipe: runs[0] for recipe, runs in found.items()}
    radius = first[DEEP]["radius"]
    shapes = {f"width {w}": [d * first[Recipe(w, d)]["ftle"] for d in DEPTHS] for w in reversed(WIDTHS)}
    gains = {recipe.scaling: recipe.depth * first[recipe]["ftle"] for recipe in SWEPT}
    figures = {
        "rich-regimes.png": plot_regimes(found),
        "rich-fields.png": plot_fields(shapes, [f"depth {depth}" for depth in DEPTHS], radius),
        "rich-scalings.png": plot_scalings(found),
        "rich-gains.png": plot_fields(gains, [f"gain {gain:g}" for gain in GAINS], radius),
    }
    pictures = {"rich-training.png": io.BytesIO(first[DEEP]["plot"])}
    for name, figure in figures.items():
        figure.savefig(pictures.setdefault(name, io.BytesIO()))
    for name, picture in pictures.items():
        # A palette makes the file a third of the size.
        image = Image.open(picture).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
        image.save(folder / name, optimize=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    recipes = [*MAPPED, HASTY, *(recipe for each in SCALED.values() for recipe in each)]
    found = {recipe: [run(recipe, seed, options.steps) for seed in range(options.seeds)] for recipe in recipes}
    print_tables(found)
    save_pictures(found, options.folder)


if __name__ == "__main__":
    main()
