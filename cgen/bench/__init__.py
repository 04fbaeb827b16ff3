"""cgen beside regex-only parsing: requests, the sides that answer them, scores and the report."""


class BenchError(ValueError):
    """Something that the user can put right."""
