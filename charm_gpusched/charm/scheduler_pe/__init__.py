"""What only a job's first PE does: it starts the pool, holds the scheduler and serves a caller."""
