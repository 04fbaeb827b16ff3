"""To the engine, a custom tool is a function of one string. On the wire, its calls are that string."""

import json
from typing import Any

from cgen_grammars.tools.tool import CUSTOM_INPUT


def custom_names(tools: Any) -> set[str]:
    """Tools that are malformed are left for the engine to refuse."""
    names = set()
    for tool in tools if isinstance(tools, list) else ():
        match tool:
            case {"input_schema": _}:
                pass
            case {"type": "custom", "custom": {"name": str(name)}} | {"type": "custom", "name": str(name)}:
                names.add(name)
    return names


def custom_input(arguments: str) -> str:
    return json.loads(arguments)[CUSTOM_INPUT]
