"""A seeded fuzzer for decoding, rebuilding and restoring. It edits the nodes of valid files."""
