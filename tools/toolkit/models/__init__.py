"""Writes GGUF models: generated ones with random weights, and real ones from Hugging Face."""
