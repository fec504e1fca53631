"""The weights of a Transformers model as the hub stores them, which is not how the model has them.

Transformers' own table says what to rename, fuse and split. These modules import Transformers.
"""
