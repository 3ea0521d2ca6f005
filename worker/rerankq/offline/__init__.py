"""`eval`, `calibrate` and `distill`, which run the serving pipelines on files."""
