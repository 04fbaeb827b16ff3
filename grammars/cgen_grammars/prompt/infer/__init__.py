"""Learn a dialect from what a template writes for probe turns, or else from what its prompt and tokenizer show."""
