"""Shares a device among requests, and spares it work. No tensors, no Kafka."""
