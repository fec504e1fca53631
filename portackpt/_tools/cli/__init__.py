"""The `portackpt` command. Each part is imported when it runs, so that `inspect` starts fast."""
