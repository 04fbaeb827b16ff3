"""OpenAI's chat completions: the request's fields, the endpoint and the response's JSON."""
