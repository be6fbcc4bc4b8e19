"""What programs call: the pool, its futures and options, and the charm.pool plugin."""
