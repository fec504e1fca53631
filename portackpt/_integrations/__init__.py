"""portackpt inside other frameworks' own checkpointing."""
