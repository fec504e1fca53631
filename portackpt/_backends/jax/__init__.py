"""JAX's arrays and pytrees."""
