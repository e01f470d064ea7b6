"""Explains each symbol of a report where it first stands.

A template writes `NOTE` wherever a note would fit. `explained` then puts there the meanings of the symbols that have
appeared since the last one, so the order of the sections need not be known.
"""

import re

from markupsafe import Markup

NOTE = Markup("<!--symbols-->")

# A pattern for each symbol, and its meaning. A meaning uses no symbol that it does not explain.
_MEANINGS = {
    "λ|λᵢ|λ_[g1]|FTLE": (
        "λ, the finite-time Lyapunov exponent (FTLE), is the logarithm of the factor by which a small change of the "
        "input grows in each layer or step: above 0 it grows, and below 0 it shrinks."
    ),
    "G_λ": "G_λ is how much that exponent varies between the points.",
    "G_J": "G_J is how much the largest stretch varies between the points.",
    "Γ": "Γ is the mean anisotropy: the largest stretch over the typical other one.",
    "J|JᵀJ|JᵀWJ": "J is the Jacobian: the matrix that says how the output moves when the input is nudged.",
    "G|Ḡ": "G is the pullback metric, which measures a small step of the input by how far it moves the output.",
    "s₁|s_[12ir]|s_i²": (
        "s₁ (or s_1) is the largest stretch: the factor by which a nudge grows in the most sensitive direction. s_2, "
        "s_3 and so on down to s_r are those of the other directions."
    ),
    r"α\*": "α* is the mean squared stretch of a random nudge.",
    "T": "T is the number of layers, or of steps, that a nudge passes.",
    "L(?!∞)": "L is the depth: the number of weight layers between the input and the output.",
    "N": "N is the number of layers.",
    "d|m|r": "d is the number of input values, m that of output values, and r the smaller of the two.",
    "g": "g is the gain: the factor that all weights are multiplied by.",
    "f|f₀|J₀": "f is the model's output. A small 0 marks the baseline's.",
    "W": "W weighs the outputs. By default they all count the same.",
    "μ|σ|θ": "μ is the mean that the model predicts, σ its spread, and θ its dispersion.",
    "E|Var": "E is the mean over the points, and Var the variance.",
    "Φ": "Φ is the Jacobian of all the steps together.",
    "L2|L∞": "The L2 size of a change is its length, and the L∞ size is its largest entry.",
    "CKA": "CKA (centred kernel alignment) tells how alike two sets of features are, from 0 to 1.",
}
_PATTERNS = {re.compile(rf"(?<![\w'.-])(?:{pattern})(?![\w'-]|\.\w)"): text for pattern, text in _MEANINGS.items()}
# Names and values come from uploads, and are no symbols.
_NO_PROSE = re.compile(r"<(code|pre|bdi|td|svg)\b.*?(</\1>|</tr>)", re.DOTALL)


def explained(page: Markup) -> Markup:
    """The page, with a note on the new symbols in place of each `NOTE`."""
    left, (*parts, last) = dict(_PATTERNS), str(page).split(str(NOTE))
    noted = []
    for part in parts:
        text = Markup(_NO_PROSE.sub(" ", part).replace("<", " <")).striptags()
        new = [left.pop(pattern) for pattern in list(left) if pattern.search(text)]
        noted += [Markup(part), Markup('<small class="symbols">{}</small>').format(" ".join(new)) if new else Markup()]
    return Markup().join([*noted, Markup(last)])
