"""Joins many SLURM jobs into one pool.

A Charm++ job cannot grow, so each allocation is a Charm++ job of its own. Its first PE, the
*gateway*, runs on the caller's host, and reaches the *hub* on PE 0 through a Unix socket.
"""
