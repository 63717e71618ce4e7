"""From a live model to a `Program`, in which each lookup is one opaque op."""
