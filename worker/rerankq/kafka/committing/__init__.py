"""What is safe to commit, and what the next owner of a partition is told."""
