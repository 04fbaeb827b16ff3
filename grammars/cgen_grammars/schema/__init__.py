"""A JSON Schema in two halves: the shape that a mask enforces, and the check of a finished call."""

from cgen_grammars.schema.schema import Schema

__all__ = ["Schema"]
