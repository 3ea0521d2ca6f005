"""Models behind an OpenAI-compatible server. No torch."""
