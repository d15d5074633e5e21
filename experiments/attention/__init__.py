"""The experiments and claims of private cross-attention."""
