"""Partitions and moves, from which any model with components can start."""
