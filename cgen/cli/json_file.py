"""Settings in JSON as editors save it, with comments and trailing commas."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rapidjson

from cgen_grammars import RequestError


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Any]:
    """The file's data. A fault in the file, or one that the block finds in the data, is raised with the file's name."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        yield rapidjson.loads(text, parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)
    except OSError as error:
        raise RequestError(f"{path}: {error.strerror}") from error
    except rapidjson.JSONDecodeError as error:
        offset, reason = re.findall(r"offset (\d+): (.*)", str(error))[0]
        lines = text.encode()[: int(offset)].decode(errors="replace").split("\n")
        raise RequestError(
            f"{path}, line {len(lines)}, column {len(lines[-1]) + 1}: not valid JSON: {reason}"
        ) from error
    except UnicodeDecodeError as error:
        raise RequestError(f"{path}, byte {error.start}: not UTF-8; save the file as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path}: {error}") from error
