"""Metrics, pictures and W&B."""
