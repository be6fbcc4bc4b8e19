"""What can be seen of a run, while it lasts and afterwards."""
