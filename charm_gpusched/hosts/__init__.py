"""Finds out what a host has: its GPUs, CPUs and memory, and who else is using them."""
