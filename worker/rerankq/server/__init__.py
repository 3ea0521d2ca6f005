"""`serve`: a worker as a process with its probes and monitoring, and a supervisor of one for each GPU."""
