"""Decides which task runs next, and on which host and GPUs."""
