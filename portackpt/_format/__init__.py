"""The file as a tree of nodes. Nothing here imports torch at import time."""
