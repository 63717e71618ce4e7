"""Comparing an export with the live model."""
