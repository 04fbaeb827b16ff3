"""Tools in every form that people give them, brought to one."""

from cgen_grammars.tools.tool import Tool, prepare_tools

__all__ = ["Tool", "prepare_tools"]
