"""Tools from a JSON file."""

import json
from pathlib import Path

from cgen_grammars import RequestError, Tool, prepare_tools


def read_tools(path: Path) -> tuple[Tool, ...]:
    """The file holds a list of tools, one tool, `{"tools": [...]}`, or an MCP server's whole reply to `tools/list`."""
    try:
        match json.loads(path.read_bytes()):
            case {"tools": tools} | {"result": {"tools": tools}} | (list() as tools):
                return prepare_tools(tools)
            case tool:
                return prepare_tools([tool])
    except OSError as error:
        raise RequestError(f"{path}: {error.strerror}") from error
    except json.JSONDecodeError as error:
        raise RequestError(f"{path}, line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from error
    except UnicodeDecodeError as error:
        raise RequestError(f"{path}, byte {error.start}: not UTF-8; save the file as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path}: {error}") from error
