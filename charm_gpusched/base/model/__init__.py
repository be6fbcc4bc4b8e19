"""Plain data that several folders share: hosts and GPUs, their readings, and attempts at tasks."""
