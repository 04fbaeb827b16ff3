"""The cache on disk: what one start works out, later ones map. It only saves time, so no fault of it is an error.

An entry is one file: a checksum of all that follows, a line of JSON, a pickle, and the pickle's arrays. A file is never
changed once it has its name, so any number of processes can map it, and they share its pages.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import json
import logging
import mmap
import os
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, TypeVar

import platformdirs
import xxhash

from cgen.errors import ModelError

log = logging.getLogger(__name__)
T = TypeVar("T")
Kind = Literal["weights", "prefixes", "settings"]

DEFAULT_BYTES = 32 * 10**9
SHARES = {"weights": 0.8, "prefixes": 0.15, "settings": 0.05}  # so that a flood of tool lists pushes out no model
SPARE_BYTES = 2 * 10**9  # that the disk keeps free
PACKAGES = ("cgen", "cgen_grammars", "cgen_kernels")
LIBRARIES = ("llguidance", "numba", "numpy", "tokenizers", "torch", "transformers")
_WHOLE, _PARTIAL = ".cgen", ".cgen-partial"
_ABANDONED_SECONDS = 600  # since the last write to a partial file
_CHECKSUM_BYTES, _ALIGNMENT, _HUGE_PAGE = 8, 64, 2**21


class File(NamedTuple):
    path: Path
    num_bytes: int
    last_use: float

    @property
    def kind(self) -> str:
        return self.path.name.partition("-")[0]

    @property
    def model(self) -> str:
        try:
            with self.path.open("rb") as file:
                return str(_read_header(file)["model"])
        except (OSError, ValueError, LookupError, TypeError):
            return "(damaged)"


class Entry:
    """The place of one value. `key` says which, and `stamp` what it was made from; both count by their `repr`.

    A value with another stamp, or from other code, is stale and gets replaced. `reducers` are as for `copyreg`.
    """

    def __init__(
        self, kind: Kind, model: str, key: object, stamp: object, reducers: Mapping[type, Any] | None = None
    ) -> None:
        name = _digest(model, key, sys.prefix, __file__)  # two installations must not keep replacing each other's
        self._room = int(max_bytes() * SHARES[kind])
        try:
            self._path = folder() / f"{kind}-{name}{_WHOLE}"
        except RuntimeError:  # the user has no home, as in some containers
            self._room = 0
        self._kind, self._model, self._reducers = kind, model, reducers or {}
        self._stamp = _digest(name, stamp, _code_stamp())

    def remember(self, build: Callable[[], T]) -> T:
        """The stored value, or else a new one, which must not be None."""
        if (value := self.get()) is None:
            value = build()
            is_new = self.put(value)
            if self._kind == "weights":
                return self.get(is_new) or value  # the copy that other processes share
        return value

    def get(self, is_new: bool = False) -> Any:
        """None if there is no sound value. Its arrays are views of the file; writing to them changes only a copy.

        One that `is_new` from this process needs no checking, which would have both copies in memory at once.
        """
        if not self._room:
            return None
        try:
            value = self._read(is_new)
        except FileNotFoundError:
            return None
        except Exception as error:  # unpickling can raise anything
            log.info("Not using the cached %s of %s: %s", self._kind, self._model, error)
            with contextlib.suppress(OSError):
                self._path.unlink()
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path)
        return value

    def put(self, value: object) -> bool:
        """Whether this has stored the value. One that another process has stored meanwhile stays."""
        try:
            return bool(self._room) and not self._path.exists() and self._write(value)
        except Exception as error:  # so can pickling
            log.info("Not caching the %s of %s: %s", self._kind, self._model, error)
            return False

    def _read(self, is_new: bool) -> Any:
        with self._path.open("rb") as file:
            status = os.fstat(file.fileno())
            if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
                raise ValueError("another user could have written the file")  # and a pickle can run code
            header, end = _read_header(file), file.tell()
            if header["stamp"] != self._stamp:
                raise ValueError("the model or the code has changed")
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):  # only Linux has this, and not in every build
            pages.madvise(mmap.MADV_HUGEPAGE)
        data, parts = memoryview(pages), []
        if not is_new and xxhash.xxh3_64_digest(data[_CHECKSUM_BYTES:]) != data[:_CHECKSUM_BYTES]:
            raise ValueError("the file is damaged")
        for size in header["sizes"]:
            end += -end % _ALIGNMENT + size
            parts.append(data[end - size : end])
        return pickle.loads(parts[0], buffers=parts[1:])

    def _write(self, value: object) -> bool:
        arrays: list[pickle.PickleBuffer] = []
        pickler = pickle.Pickler(stream := io.BytesIO(), protocol=5, buffer_callback=arrays.append)
        pickler.dispatch_table = self._reducers
        pickler.dump(value)
        parts = [stream.getbuffer(), *(array.raw() for array in arrays)]
        header = {"model": self._model, "stamp": self._stamp, "sizes": list(map(len, parts))}
        pieces: list[bytes | memoryview] = [json.dumps(header).encode() + b"\n"]
        end = _CHECKSUM_BYTES + len(pieces[0])
        for part in parts:
            pieces += bytes(-end % _ALIGNMENT), part
            end += -end % _ALIGNMENT + len(part)
        self._make_room(end)
        handle, partial = tempfile.mkstemp(_PARTIAL, f"{self._kind}-", self._path.parent)  # for its owner alone
        try:
            with open(handle, "wb", buffering=_HUGE_PAGE) as file:
                _write_checked(file, pieces)
            if is_first := not self._path.exists():
                os.replace(partial, self._path)
            return is_first
        finally:
            Path(partial).unlink(missing_ok=True)

    def _make_room(self, num_bytes: int) -> None:
        if num_bytes > self._room:
            raise ValueError(f"{num_bytes:,} bytes are more than CGEN_CACHE_BYTES leaves for them")
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        room = self._room - num_bytes
        for file in files():
            is_abandoned = file.path.suffix == _PARTIAL and file.last_use < time.time() - _ABANDONED_SECONDS
            if file.kind == self._kind and not is_abandoned:
                room -= file.num_bytes
            if is_abandoned or (file.kind == self._kind and room < 0):
                file.path.unlink(missing_ok=True)
        if shutil.disk_usage(self._path.parent).free < num_bytes + SPARE_BYTES:
            raise ValueError("the disk is nearly full")


def folder() -> Path:
    return Path(os.getenv("CGEN_CACHE_DIR") or platformdirs.user_cache_dir("cgen", appauthor=False)).expanduser()


def max_bytes() -> int:
    text = os.getenv("CGEN_CACHE_BYTES") or str(DEFAULT_BYTES)
    if not text.isdecimal():
        raise ModelError(f"CGEN_CACHE_BYTES: {text!r} is not a number of bytes; 0 turns the cache off")
    return int(text)


def files() -> list[File]:
    """The cache's own, whatever else its folder holds; the latest used first."""
    found = []
    for path in folder().glob(f"*{_WHOLE}*"):
        if path.suffix in (_WHOLE, _PARTIAL):
            with contextlib.suppress(FileNotFoundError):  # another process was first
                status = path.stat()
                found.append(File(path, status.st_size, status.st_mtime))
    return sorted((file for file in found if file.kind in SHARES), key=lambda file: -file.last_use)


def stamp_of(paths: Iterable[Path]) -> list[tuple[object, ...]]:
    """Changes when any of the files does. A copy may keep the time of the last write, but not that of the change."""
    statuses = {str(path): path.stat() for path in sorted(paths) if path.is_file()}
    return [(path, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in statuses.items()]


def describe_bytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


def _write_checked(file: BinaryIO, pieces: list[bytes | memoryview]) -> None:
    """In whole huge pages, which Linux then maps as such. The checksum also shows what a power cut has lost."""
    checksum, end = xxhash.xxh3_64(), file.write(bytes(_CHECKSUM_BYTES))
    for rest in pieces:
        while rest:
            size = _HUGE_PAGE - end % _HUGE_PAGE
            checksum.update(rest[:size])
            end += file.write(rest[:size])
            rest = rest[size:]
    file.seek(0)
    file.write(checksum.digest())


def _read_header(file: BinaryIO) -> Any:
    file.seek(_CHECKSUM_BYTES)
    return json.loads(file.readline(2**24))


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


@functools.cache
def _code_stamp() -> str:
    roots = [Path(spec.origin).parent for name in PACKAGES if (spec := importlib.util.find_spec(name)) and spec.origin]
    sources = [xxhash.xxh3_64_digest(path.read_bytes()) for root in roots for path in sorted(root.rglob("*.py"))]
    versions = [each.version for name in LIBRARIES for each in importlib.metadata.distributions(name=name)]
    return _digest(sources, versions, sys.version)
