"""Enters JAX's kinds."""
