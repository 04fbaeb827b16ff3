"""JSON Lines files: requests as people save them, and results that a killed run can go on from."""

import codecs
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cgen_grammars import RequestError


def numbered(content: bytes) -> list[tuple[int, bytes]]:
    """The lines that are not blank. They stay bytes, so that a bad one spoils no other."""
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    return [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]


def parse(line: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(line.decode())
    except json.JSONDecodeError as error:
        raise RequestError(f"not JSON: {error.msg} at column {error.colno}") from None
    except UnicodeDecodeError as error:
        raise RequestError(f"byte {error.start}: not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(str(error)) from None
    if not isinstance(fields, dict):
        raise RequestError('a line must be an object, such as {"messages": ..., "tools": ...}')
    return fields


class ResultFile:
    """Grows a line at a time. Nothing is written to it before the first `append`."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise RequestError(f"{path}: results need a plain file")
        self.path = path
        content = path.read_bytes() if path.exists() else b""
        last = content.rpartition(b"\n")[2]
        whole = content.removesuffix(last) if _is_cut_short(last) else content
        self.lines = numbered(whole)
        self._size, self._lacks_line_end = len(whole), whole[-1:] not in b"\n"

    def append(self, entry: dict[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            file.truncate(self._size)
            self._size += file.write(b"\n" * self._lacks_line_end + _line(entry))
        self._lacks_line_end = False

    def replace(self, entries: Iterable[dict[str, Any]]) -> None:
        """The last write. A kill leaves either the old lines or the new."""
        target = self.path.resolve()
        draft = target.with_name(f".{target.name}.partial")
        with draft.open("wb") as file:
            file.writelines(map(_line, entries))
        shutil.copymode(target, draft)
        draft.replace(target)


def _line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _is_cut_short(line: bytes) -> bool:
    """As a killed run leaves its last line."""
    try:
        parse(line)
    except RequestError:
        return line.startswith(b"{")
    return False
