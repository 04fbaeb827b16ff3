"""OpenAI's chat completions: the request's fields and the response's JSON."""
