"""Pairs per second on a CPU, beside the peers."""
