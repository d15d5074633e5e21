"""Reading users' files, and writing ours safely. Internal."""
