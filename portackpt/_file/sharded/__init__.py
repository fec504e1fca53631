"""Checkpoints that many ranks write: spec/sharded.md."""
