"""The argument `edits`: a view of a file in which some tensors are joined, cut or resized."""
