"""Consuming requests, publishing results and committing offsets. No torch."""
