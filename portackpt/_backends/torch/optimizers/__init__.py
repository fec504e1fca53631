"""Optimizers: their parts, their state by path, and restoring it."""
