"""The analysis `linear_network_geodesic`."""
