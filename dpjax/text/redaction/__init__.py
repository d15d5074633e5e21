"""Finding names and numbers in a text, and sending stand-ins in their place."""
