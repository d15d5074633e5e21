"""What a user's table means: its header, its numbers, and the columns to use."""
