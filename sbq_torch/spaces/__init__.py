"""Gymnasium's spaces as the numbers that tables, kernels and networks work on."""
