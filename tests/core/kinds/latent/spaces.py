"""Decoders whose geometry has closed forms, and points for them."""

import numpy as np
import torch

from tests.core.riemann.models import Formula, sphere

SPHERE = Formula(sphere)
PLANE = Formula(lambda z: 1.0 * z)
NORMAL = Formula(lambda z: (z[:, :1] * 1.0, z[:, 1:].exp(), 2 * z[:, 1:]))
"""(μ, ln σ) -> the mean, the standard deviation and the log variance."""
BY_STD = {"output": "output[0]", "metric": {"type": "gaussian", "std": "output[1]"}}
BY_LOG_VAR = {"output": "output[0]", "metric": {"type": "gaussian", "log_var": "output[2]"}}


def patch(count, seed=0):
    """Polar angles and azimuths, away from the poles."""
    return np.random.default_rng(seed).uniform([0.7, -0.9], [2.2, 0.9], (count, 2))


def on_sphere(points):
    return sphere(torch.tensor(np.reshape(points, (-1, 2)))).numpy()


def arcs(points):
    vectors = on_sphere(points)
    return np.arccos(np.clip(vectors @ vectors.T, -1, 1))


def arch(count=400):
    """Points around the upper half of the unit circle."""
    angles = np.linspace(0, np.pi, count)
    return np.stack([np.cos(angles), np.sin(angles)], 1) + np.random.default_rng(0).normal(0, 0.02, (count, 2))


def warned(analysis):
    return {each.code: each.message for each in analysis.result.warnings}
