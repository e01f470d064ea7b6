"""The analyses `geodesic` and `exp_map`."""
