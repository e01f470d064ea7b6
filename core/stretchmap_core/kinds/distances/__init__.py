"""Geodesic distances between all points, and how well latent distances stand in for them."""
