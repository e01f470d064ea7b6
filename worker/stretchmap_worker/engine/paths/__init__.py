"""Curves and planes in the input space of a map, under its pullback metric."""
