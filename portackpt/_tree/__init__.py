"""Live objects as a tree: how each kind is taken apart and put together again."""
