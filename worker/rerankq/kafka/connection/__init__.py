"""Clients of a cluster: security, topics, retries, and batches that cannot be trusted."""
