"""Prompts, packing, attention and the back ends that run models. No Kafka."""
