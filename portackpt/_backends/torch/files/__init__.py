"""The files of `torch.save`, which `convert` reads and writes a piece at a time."""
