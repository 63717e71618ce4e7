"""A program's lookups and conditions in torch's own ops, so that it runs without pmt."""
