"""Rows that a GPU addresses. Triton and CUDA's bindings are imported only when they are used."""
