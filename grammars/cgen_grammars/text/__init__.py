"""A model's text to events and calls, and calls back to text."""
