"""OpenAI's Responses: the request, its input items and tools, the response, and the store of past ones."""
