"""Tools from a file of JSON or Python."""

import importlib.util
import inspect
import sys
import traceback
from pathlib import Path
from typing import Any

from cgen.cli import json_file
from cgen_grammars import RequestError, Tool, prepare_tools

_MODULE = "cgen_tool_file"  # the file's own name could hide a module that cgen needs


def read_tools(path: Path | None) -> tuple[Tool, ...]:
    """JSON holds a list of tools, one tool, `{"tools": [...]}`, or an MCP server's whole reply to `tools/list`."""
    if path is None:
        return ()
    if path.suffix == ".py":
        return prepare_tools(_functions(path))
    with json_file.reading(path) as data:
        match data:
            case {"tools": tools} | {"result": {"tools": tools}} | (list() as tools):
                return prepare_tools(tools)
        return prepare_tools([data])


def _functions(path: Path) -> list[Any]:
    """What the file names in `__all__`, or else the public functions that it defines."""
    spec = importlib.util.spec_from_file_location(_MODULE, path.resolve())
    assert spec and spec.loader
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # it may import its neighbours
    try:
        spec.loader.exec_module(module)
        named = [getattr(module, name) for name in getattr(module, "__all__", ())]
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        place = f"{path}, line {frames[-1].lineno}" if frames else path
        raise RequestError(f"{place}: {type(error).__name__}: {error}") from error
    functions = named or [
        value
        for name, value in vars(module).items()
        if inspect.isroutine(value) and getattr(value, "__module__", None) == _MODULE and not name.startswith("_")
        if value.__name__ != "<lambda>"
    ]
    if not functions:
        raise RequestError(f"{path}: defines no public function to use as a tool")
    return list(dict.fromkeys(functions))
