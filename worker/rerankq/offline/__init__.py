"""Measures, calibrates and distils the serving pipeline, on files."""
