"""Shares a device among requests: queues, batching and deadlines. No tensors, no Kafka."""
