"""What only PE 0 does: it holds the scheduler, starts the pool and serves a plain caller."""
