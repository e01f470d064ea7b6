"""Linearises a map once at a batch of points, and then passes any number of directions through it, either way.

`plan` cuts the graph into steps. Each step has a rule, which gives its value and its slopes: the common operators have
rules of their own, and `general` serves the rest. `passes` chains the slopes, and `kernel` makes Jacobians of them.

Every tensor here is [directions, points, *one sample's shape]. A value has one direction, and a tangent that is the
same at all points has one point, so both broadcast.
"""
