"""The back ends, which turn text into a model's scores: in this process, or through a server. No Kafka."""
