"""NumPy's arrays, scalars, dtypes and generators."""
