"""Llama-like models and hybrids of them on cgen's own decoder."""
