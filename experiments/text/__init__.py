"""The experiments and claims of private question answering."""
