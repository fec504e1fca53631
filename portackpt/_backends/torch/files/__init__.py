"""Writes the files of `torch.save`, a piece at a time."""
