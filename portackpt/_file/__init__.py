"""The file as a tree of nodes and entries, its readers and its writer."""
