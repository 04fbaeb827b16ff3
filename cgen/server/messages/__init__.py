"""Anthropic's Messages: the request, and the response and its errors."""
