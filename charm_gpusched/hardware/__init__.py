"""What a host has: GPUs, the visible-device list, CPU and memory limits."""
