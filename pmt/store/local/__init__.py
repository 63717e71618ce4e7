"""Stores whose rows this process can address. They differ only in the memory they allocate."""
