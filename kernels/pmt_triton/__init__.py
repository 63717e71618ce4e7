"""Triton kernels for rows that a GPU addresses. They take raw addresses, and trust them."""
