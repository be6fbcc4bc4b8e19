"""What a task knows and tells about itself: its context, its label and its metrics."""
