"""HDF5 that another program wrote or edited, read by way of a sealed copy.

`reader` and `process` run in the caller's process. The other modules run only in the child.
"""
