"""Takes a worker's share of a topic, within its budget."""
