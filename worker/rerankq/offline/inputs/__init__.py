"""Reads requests, runs and relevance judgments."""
