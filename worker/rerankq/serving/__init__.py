"""`serve`: a worker as a process, and a supervisor of one such process for each GPU."""
