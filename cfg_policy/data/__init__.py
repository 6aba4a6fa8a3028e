"""Demonstrations: episodes, their store, and training windows."""
