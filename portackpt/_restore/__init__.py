"""Filling objects that the caller built: match, check everything, and only then change."""
