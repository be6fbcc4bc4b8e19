"""The user's program: its script, how to run it, and which code belongs to it."""
