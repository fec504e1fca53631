"""Long sequences that are stored with one dataset for each field, as in spec/columns.md."""
