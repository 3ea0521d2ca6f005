"""`rerankq distill`: trains a small cross-encoder on the labels of a pipeline."""
