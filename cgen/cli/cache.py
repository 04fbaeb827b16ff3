"""`cgen cache`: what the cache on disk holds, and clearing it."""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from typing import Any


def add_command(commands: Any) -> None:
    """To the subparsers of `cgen`."""
    command = commands.add_parser("cache", help="list or clear what is kept on disk for a quick start")
    command.add_argument("action", nargs="?", choices=["list", "clear"], default="list", help="default: %(default)s")
    command.add_argument("model", nargs="?", help="a hub name or a folder; default: all")
    command.set_defaults(command=_run)


def _run(options: argparse.Namespace) -> None:
    from cgen import store

    models: dict[str, list[store.File]] = defaultdict(list)
    for file in store.files():
        models[file.model].append(file)
    if options.model:
        names = options.model, str(Path(options.model).expanduser().resolve())
        if not (models := {name: files for name, files in models.items() if name in names}):
            raise ValueError(f"the cache holds nothing of {options.model}; `cgen cache` lists its models")
    chosen = [file for files in models.values() for file in files]
    total = store.describe_bytes(sum(file.num_bytes for file in chosen))
    if options.action == "clear":
        for file in chosen:
            file.path.unlink(missing_ok=True)
        print(f"Removed {total} from {store.folder()}")
        return
    print(f"{store.folder()}: {total}, of at most {store.describe_bytes(store.max_bytes())}")
    if models:
        print(*(f"{kind.title():>10}" for kind in store.SHARES), " Last used ", " Model")
    for model, files in models.items():
        sizes = (sum(file.num_bytes for file in files if file.kind == kind) for kind in store.SHARES)
        day = time.strftime("%Y-%m-%d", time.localtime(files[0].last_use))
        print(*(f"{store.describe_bytes(size):>10}" for size in sizes), f" {day}  {model}")
