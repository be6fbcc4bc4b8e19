"""The starter: reports its host's GPUs, starts its PEs, and leaves nothing running at the end."""
