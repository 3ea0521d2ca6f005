"""What a worker tells its operators: metrics, logs, spans and health."""
