"""What torch's operations do with a managed tensor, by family."""
