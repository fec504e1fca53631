"""What a checkpoint holds, for people and for scripts. Nothing here imports torch or NumPy."""
