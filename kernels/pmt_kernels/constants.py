"""Multipliers of the hash functions, shared with their plain-torch twins."""

# 2**64 and 2**32 divided by the golden ratio: steps that spread consecutive counters evenly.
GOLDEN_64 = 0x9E3779B97F4A7C15
GOLDEN_32 = 0x9E3779B9

# The finaliser of SplitMix64.
MIX_64_A = 0xBF58476D1CE4E5B9
MIX_64_B = 0x94D049BB133111EB

# Wellons's lowbias32.
MIX_32_A = 0x7FEB352D
MIX_32_B = 0x846CA68B

# An admission counter has this many bits for its count, below those of its last step.
COUNT_BITS = 20
