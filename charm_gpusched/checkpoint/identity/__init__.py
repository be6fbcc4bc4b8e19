"""Decides which saved results belong to a call, by the content of its code and its items."""
