"""Shows a run's status and progress in a terminal."""
