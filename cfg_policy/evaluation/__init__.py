"""Rollouts in Gymnasium and their statistics."""
