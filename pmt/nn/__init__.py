"""Modules whose weights are managed tables."""
