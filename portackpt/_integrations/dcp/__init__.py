"""Storage for torch.distributed.checkpoint."""
