"""The Kafka front end: consumes requests, publishes results and commits offsets. No torch."""
