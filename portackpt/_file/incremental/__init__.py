"""Files that leave their unchanged tensors in a base: spec/incremental.md."""
