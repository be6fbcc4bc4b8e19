"""Finds hosts and PEs that are lost, and lets the run go on without them."""
