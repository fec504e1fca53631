"""How two checkpoints differ. It needs no torch, and reads data a piece at a time."""
