"""Measures speed, memory and accuracy, and reports the figures."""
