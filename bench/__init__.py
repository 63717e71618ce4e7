"""Benchmarks. Run each as `python -m bench.NAME` on an otherwise idle machine."""
