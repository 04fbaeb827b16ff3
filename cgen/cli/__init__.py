"""The `cgen` command."""

from cgen.cli.commands import main

__all__ = ["main"]
