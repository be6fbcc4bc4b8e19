"""The starter, the process that starts and outlives the PEs of one host."""
