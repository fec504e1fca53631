"""Datasets that are joined, cut, reshaped or transposed from stored ones as they are read."""
