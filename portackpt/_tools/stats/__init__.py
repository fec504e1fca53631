"""The numbers in a checkpoint, measured a piece at a time. It needs NumPy, and no torch."""
