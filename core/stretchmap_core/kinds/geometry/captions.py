"""How to read each plot of an audit, in the report's order."""

from stretchmap_core.spec.kind import GROUPS_CAPTION

CAPTIONS = {
    "field.png": (
        "The exponent λ at each point of the plane. The model is most sensitive in yellow places, and least in "
        "purple ones. The red ridges are the lines of highest λ. In a classifier that has learned its task, they "
        "follow the decision boundary."
    ),
    "spectrum.png": (
        "How many times as large a small change of the input comes out, in each direction, the most sensitive first. A "
        "steep fall means that a few directions matter and the rest hardly do. The pale bars show how the points "
        "differ."
    ),
    "lyapunov_spectrum.png": (
        "The exponent λ of each direction as the map is iterated. One above the dashed line means that nearby orbits "
        "part, as in chaos."
    ),
    "ftle.png": (
        "How many points have each exponent λ, which follows from the largest stretch s₁. The further to the right, "
        "the more sensitive the point. A narrow peak means that the model treats all points alike."
    ),
    "directions.png": (
        "Each row has a sensitive input, and then the changes of it that the model amplifies most, with the factor. "
        "Red and blue are opposite signs."
    ),
    "alignment.png": (
        "The exponent λ of each class and, for a classifier, of each point against how sure the model is there. If the "
        "cloud falls to the right, the model is most sensitive where it is least sure."
    ),
    "groups.png": GROUPS_CAPTION,
    "null_baseline.png": (
        "The network's own value, beside those of copies whose weights were shuffled. A value far outside theirs comes "
        "from the way that training arranged the weights."
    ),
    "metric_ellipses.png": (
        "Each ellipse holds the steps of the input that move the output equally far. If the metric G were flat, all "
        "would be equal circles on an even colour."
    ),
    "flattening_loss.png": (
        "How far the metric G is from its mean size α* at each place. In the darker places, plain distances between "
        "inputs mislead most."
    ),
    "curvature.png": (
        "Each dot is a point. In red places the space bends like a sphere, and in blue ones like a saddle. Only where "
        "it is grey can new coordinates make it flat."
    ),
}
