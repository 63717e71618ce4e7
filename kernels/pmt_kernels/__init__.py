"""Compiled loops over embedding rows. They know NumPy and Numba, and nothing of torch."""
