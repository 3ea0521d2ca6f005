"""The usual ways to rerank without rerankq. They import nothing of it."""
