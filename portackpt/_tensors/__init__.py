"""Tensors as memory: their layout, their device, and moving their bytes."""
