"""OpenAI's chat completions: the request's fields, the endpoint, its choices and the response's JSON."""
