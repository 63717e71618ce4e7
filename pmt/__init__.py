"""Embedding tables of any size, held anywhere, as ordinary PyTorch parameters."""
