"""OmegaConf's configs, as plain nested items. Nothing here resolves an interpolation."""
