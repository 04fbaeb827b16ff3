"""What the benchmark commands share: options, the record of the machine, and how they fail."""

import argparse
import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import joblib

import cgen
from bench.peers import llama_cpp
from cgen.bench import BenchError, machine
from cgen.cli.arguments import natural as natural
from cgen.cli.arguments import positive

RUNS = Path(__file__).parents[1] / "runs"


def parser(name: str, description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(prog=f"python -m bench.{name}", description=description)
    options.add_argument("--model", default=cgen.DEFAULT, help="a hub name or a folder")
    options.add_argument("--threads", type=positive, default=joblib.cpu_count(only_physical_cores=True))
    options.add_argument("--out", type=Path, default=RUNS / time.strftime(f"{name}-%Y%m%d-%H%M%S"), metavar="FOLDER")
    llama_cpp.add_options(options)
    return options


def setting(options: argparse.Namespace) -> dict[str, Any]:
    return machine.setting(options.model, options.threads) | {"llama_args": options.llama_args}


def llama_server(
    options: argparse.Namespace, context: int, gguf: Path | None = None
) -> contextlib.AbstractContextManager[str | None]:
    """The peer's URL, or None if no server was given."""
    if not options.llama_server:
        return contextlib.nullcontext()
    return llama_cpp.serve(
        options.llama_server,
        gguf or options.gguf,
        context=context,
        threads=options.threads,
        arguments=options.llama_args,
    )


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (BenchError, llama_cpp.LlamaError, cgen.ModelError, cgen.RequestError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
