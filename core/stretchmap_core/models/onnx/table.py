"""The operator table of docs/reference/operators.md. `python -m stretchmap_core.models.onnx.table FILE` rewrites it."""

import sys
from pathlib import Path

from stretchmap_core.models.onnx import operators, registry, upgrade

__all__ = ["operators", "updated"]

_MARK = "<!-- The rest of this page is generated from the operator registry. -->"
_FAMILIES = {
    "products": "Matrix products",
    "convolution": "Convolution",
    "pooling": "Pooling",
    "normalization": "Normalisation",
    "activations": "Activations",
    "elementwise": "Elementwise",
    "reductions": "Reductions",
    "layout": "Layout",
    "indexing": "Indexing",
    "constants": "Shapes and constants",
    "resampling": "Resampling",
    "warping": "Warping",
    "fourier": "Fourier transforms",
    "recurrent": "Recurrent layers",
    "control": "Control flow",
    "sequences": "Sequences and optionals",
    "expanded": "Run from the standard's function body",
    "quantization": "Quantization",
    "qlinear": "Static quantization",
    "dynamic": "Dynamic quantization",
    "packed": "Weights of a few bits",
    "randomness": "Random",
    "classical": "`ai.onnx.ml`",
    "fused": "Fused by onnxruntime",
    "attention": "onnxruntime's attention",
}


def updated(page: str) -> str:
    """`page` with all that follows the mark generated anew."""
    newest = [versions[-1] for _, versions in sorted(registry.OPERATORS.items())]
    families: dict[str, list[str]] = {family: [] for family in _FAMILIES}
    for each in newest:
        families[each.family].append(_name(each) + "†" * (not each.differentiable))
    lines = [
        f"{len(newest)} operators, in opsets {upgrade.OPSET} to {registry.NEWEST_OPSET}. "
        "† marks those whose outputs are constant, stepwise or random, and",
        "‡ those in the domain `com.microsoft`.",
        "",
        *(f"- **{_FAMILIES[family]}:** {', '.join(names)}" for family, names in families.items()),
    ]
    return "\n".join([page[: page.index(_MARK)] + _MARK, "", *lines, ""])


def _name(operator: registry.Operator) -> str:
    return operator.op_type + "‡" * (operator.domain == registry.MICROSOFT)


if __name__ == "__main__":
    _page = Path(sys.argv[1])
    _page.write_text(updated(_page.read_text(encoding="utf-8")), encoding="utf-8")
