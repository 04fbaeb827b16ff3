"""Messages and tools to a prompt, through the model's own chat template."""
