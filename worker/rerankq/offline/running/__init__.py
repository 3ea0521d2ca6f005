"""Runs requests through the serving pipelines, and pays for no model call twice."""
