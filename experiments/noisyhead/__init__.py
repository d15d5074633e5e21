"""The experiments and claims of NoisyHead."""
