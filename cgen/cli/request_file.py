"""One reply a line for a JSON Lines file of requests."""

import hashlib
import json
import sys
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from cgen.core import json_lines
from cgen_grammars import RequestError, Tool
from cgen_grammars.prompt.messages import message_list

if TYPE_CHECKING:
    from cgen.engine import Engine

_LABELS = ("id", "custom_id")  # copied to the reply
_IGNORED = ("model", "stream", "stream_options", "answers")  # in logs of requests, and in the benchmark's files
_Record = dict[str, Any]


class RequestFile:
    """`opening`, `tools` and `options` serve the lines that have no system message, tools or such option."""

    def __init__(
        self, path: Path, opening: list[_Record], tools: tuple[Tool, ...], options: dict[str, Any], setting: Any
    ) -> None:
        self._path, self._opening, self._defaults = path, opening, options | {"tools": tools}
        lines = json_lines.numbered(sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes())
        if not lines:
            raise RequestError(f"{path}: holds no request")
        # A key stands for all that shapes a reply, and not for its place, so lines may be mended, added or moved.
        shared = hashlib.sha256(json.dumps([setting, opening, [t.declaration for t in tools], options]).encode())
        seen: Counter[bytes] = Counter()
        self._lines: dict[str, tuple[int, bytes]] = {}
        for number, line in lines:
            seen[line] += 1
            key = hashlib.sha256(b"%b %d %b" % (shared.digest(), seen[line], line)).hexdigest()[:16]
            self._lines[key] = number, line

    def answer(self, load: Callable[[], "Engine"], out: Path | None) -> None:
        """Prints the replies, or writes them to `out` and keeps those that it has. Raises at the end if any failed."""
        results = json_lines.ResultFile(out) if out else None
        records = self._earlier(results) if results else {}
        writing = threading.Lock()

        def work(key: str) -> _Record:
            records[key] = self._record(engine, key)
            if results:
                with writing:
                    results.append(records[key])  # at once, so that a kill loses none behind a slow request
            return records[key]

        if left := [key for key in self._lines if key not in records]:
            engine = load()
            with ThreadPoolExecutor(engine.limits.max_batch) as pool, engine:  # closing the engine ends the pool's work
                progress = {"total": len(self._lines), "initial": len(records), "unit": "request", "disable": None}
                for record in tqdm(pool.map(work, left), **progress):  # type: ignore[call-overload]
                    if not out:
                        tqdm.write(json.dumps(record))
                        sys.stdout.flush()
                    if "error" in record:
                        tqdm.write(f"cgen: {self._path}:{record['line']}: {record['error']}", file=sys.stderr)
        if results:
            results.replace(records[key] | {"line": number} for key, (number, _) in self._lines.items())
        if num_failed := sum("error" in record for record in records.values()):
            raise RequestError(f"{num_failed} of {len(records)} requests failed; the others have their replies")

    def _earlier(self, results: json_lines.ResultFile) -> dict[str, _Record]:
        """The replies of an earlier run. Its failures are tried again."""
        records = {}
        for number, line in results.lines:
            try:
                record = json_lines.parse(line)
            except RequestError:
                record = {}
            match record:
                case {"key": str(key), "message": _} if key in self._lines:
                    records[key] = record
                case {"key": str(), "error": _}:
                    pass
                case _:
                    raise RequestError(
                        f"{results.path}:{number}: not a reply to these requests with these options; name another --out"
                    )
        return records

    def _record(self, engine: "Engine", key: str) -> _Record:
        number, line = self._lines[key]
        record: _Record = {"line": number, "key": key}
        try:
            fields = json_lines.parse(line)
            record |= {name: fields[name] for name in _LABELS if name in fields}
            request = self._defaults | {name: fields[name] for name in fields if name not in (*_LABELS, *_IGNORED)}
            messages = message_list(request.pop("messages", None))
            has_system = isinstance(messages[0], dict) and messages[0].get("role") in ("system", "developer")
            reply = engine.generate(messages if has_system else self._opening + messages, **request)
        except Exception as error:
            if engine.is_closed:  # no fault of this line's
                raise
            return record | {"error": str(error)}
        record |= {"message": reply.message, "finish_reason": reply.finish_reason, "usage": asdict(reply.usage)}
        return record | ({"logprobs": list(map(asdict, reply.logprobs))} if reply.logprobs else {})
