"""Sensor encoders, null tokens and backbones."""
