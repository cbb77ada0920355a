"""Rows, tracks and samples, laid out as kernels read them."""
