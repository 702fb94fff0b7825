"""Tensors in, a frozen result out; one solver per file."""
