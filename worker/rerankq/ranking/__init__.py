"""Pipelines and ranking methods, written against the model protocols in `types`. No torch, no Kafka."""
