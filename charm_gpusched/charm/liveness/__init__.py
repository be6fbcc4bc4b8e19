"""The watchdog: a process on each host that finds lost hosts and PEs, and ends what must go."""
