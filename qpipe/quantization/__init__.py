"""Grids, solvers, foldable transforms and bit allocation."""
