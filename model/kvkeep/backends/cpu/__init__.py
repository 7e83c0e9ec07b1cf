"""Tuned CPU kernels, compiled by Numba."""
