"""All that knows Charm++. It carries the scheduler's commands to the workers, and events back."""
