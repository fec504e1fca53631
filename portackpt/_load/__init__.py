"""From a file to new objects."""
