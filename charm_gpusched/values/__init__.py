"""Turns values into bytes and back, and keeps large ones in shared memory."""
