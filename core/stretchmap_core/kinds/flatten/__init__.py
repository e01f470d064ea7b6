"""A decoder in new coordinates, in which straight lines are nearly shortest paths."""
