"""The fused CPU engine, and the linear layers and streams that every engine uses on a CPU."""
