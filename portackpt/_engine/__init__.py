"""Save, load and restore, in terms of entries, kinds and leaves. It knows no framework."""
