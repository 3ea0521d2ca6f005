"""A real single-node Apache Kafka for the demo, the tests and development."""
