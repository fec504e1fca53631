"""Modules: their parts, their paths, and restoring them."""
