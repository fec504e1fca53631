"""From live objects to a file."""
