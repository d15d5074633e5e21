"""The experiments and claims of private associative memory."""
