"""Faults under load, on a real broker with real worker processes, and an audit of what came out."""
