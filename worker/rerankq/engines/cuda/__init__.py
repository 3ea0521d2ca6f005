"""The CUDA parts of the packed engine: its Triton kernel, CUDA graphs and pinned transfers."""
