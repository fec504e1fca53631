"""`CheckpointManager`: a folder of checkpoints, one for each saved step."""
