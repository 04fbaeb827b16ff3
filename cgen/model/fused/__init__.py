"""Llama-shaped models on cgen's own decoder."""
