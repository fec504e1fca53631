"""Checkpoints that are a directory of shards and an index (spec/sharded.md)."""
