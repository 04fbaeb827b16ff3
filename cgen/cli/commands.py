"""The `cgen` command. Each subcommand imports what it needs, so that `--help` answers at once."""

import argparse
import atexit
import contextlib
import gc
import io
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

from cgen.cli.arguments import LIMITS, build_parser
from cgen.defaults import DEFAULT

if TYPE_CHECKING:
    from cgen.engine import Engine
    from cgen_grammars import Tool


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser(_COMMANDS).parse_args(arguments)
    from cgen.errors import BusyError, ModelError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a pipe's own encoding may not hold the reply
    logging.basicConfig(format="%(message)s")
    logging.getLogger("cgen.progress").setLevel(logging.INFO)
    try:
        options.command(options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ModelError, BusyError, ValueError, OSError) as error:
        print(f"cgen: {error}", file=sys.stderr)
        return 1
    return 0


def _run(options: argparse.Namespace) -> None:
    from cgen.cli.tool_file import read_tools

    # Walking torch's objects, as they are imported and again at the exit, would take half a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    tools = read_tools(options.tools)
    if options.requests:
        return _run_requests(options, tools)
    if options.out:
        raise ValueError("--out: it goes with --requests")
    settings = _request_options(options, tools)
    question = _standard_input().read().strip("\n") if options.question == "-" else options.question
    if options.question == "-" and not question.strip():
        raise ValueError("standard input holds no question")
    messages = [*_opening(options), {"role": "user", "content": question}]

    from cgen.cli.terminal import print_stream

    with _load(options) as engine:
        if options.json or options.explain:
            reply = engine.generate(messages, tools, **settings)
        else:
            reply = print_stream(engine.stream(messages, tools, **settings))
        if options.explain:
            from cgen.cli.explain import explain

            explain(engine.render(messages, tools, **settings), reply, to_stderr=options.json)
    if options.json:
        print(json.dumps(reply.message, ensure_ascii=False))
    if reply.finish_reason == "length":
        print(f"cgen: the reply was cut off after {reply.usage.completion_tokens} tokens", file=sys.stderr)


def _run_requests(options: argparse.Namespace, tools: "tuple[Tool, ...]") -> None:
    from cgen.cli.request_file import RequestFile

    if options.explain:
        raise ValueError("--explain: it shows one question, and does not go with --requests")
    setting = [_model(options), options.revision, options.dialect, _template(options), options.quantize]
    requests = RequestFile(options.requests, _opening(options), tools, _request_options(options), setting)
    requests.answer(lambda: _load(options), options.out)


def _chat(options: argparse.Namespace) -> None:
    from cgen.cli.tool_file import read_tools
    from cgen_grammars import prepare_tools

    tools = read_tools(options.tools)
    with contextlib.ExitStack() as stack:
        if options.mcp:
            from cgen.cli.mcp_tools import connect

            tools = prepare_tools([*tools, *stack.enter_context(connect(options.mcp))])
        settings = _request_options(options, tools)
        from cgen.cli.chat import Chat

        _standard_input()
        engine = stack.enter_context(_load(options))
        Chat(engine, tools, _opening(options), settings, options.max_steps, asks=not options.yes).run()


def _bench(options: argparse.Namespace) -> None:
    _request_options(options)
    from cgen.cli.bench import bench

    bench(options, _model(options), _engine_options(options))


def _serve(options: argparse.Namespace) -> None:
    try:
        from cgen.server import serve
    except ModuleNotFoundError as error:
        raise ValueError(
            f'serving needs {error.name}; in the project\'s folder, run: pip install ".[serve]"'
        ) from error
    in_environment = [os.getenv("CGEN_API_KEY"), *os.getenv("CGEN_API_KEYS", "").split(",")]
    keys = options.api_key or [key for key in in_environment if key]
    settings = _engine_options(options) | {"name": options.served_model_name}
    serve(_model(options), options.host, options.port, keys, options.allow_unauthenticated, **settings)


def _quantize(options: argparse.Namespace) -> None:
    from cgen.quantize import quantize

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinding removes what was written so far
    print(f"Wrote {quantize(options.model, options.folder, options.revision)}")


def _check(options: argparse.Namespace) -> None:
    from cgen.cli.tool_file import read_tools

    tools = read_tools(options.tools)
    from cgen.cli.check import check

    for line in check(options.model, tools, options.dialect, _template(options), options.revision):
        print(line)


def _grammar(options: argparse.Namespace) -> None:
    from cgen.cli.tool_file import read_tools
    from cgen_grammars import Prompter, catalog, unmasked_keywords

    tools = read_tools(options.tools)
    dialect = catalog.find(options.dialect) if options.dialect else None
    from cgen.checkpoint import Checkpoint

    tokenizer = Checkpoint(options.model, options.revision).load_tokenizer()
    # The prompt's ending tells whether the model starts inside its reasoning.
    prompt = Prompter(tokenizer, _template(options), dialect).render([{"role": "user", "content": "Hello"}], tools)
    grammar = prompt.dialect.grammar(
        tools,
        tokenizer,
        tool_choice=options.tool_choice or "auto",
        parallel_tool_calls=not options.one_call,
        reasoning=options.reasoning or prompt.reasoning,
    )
    print(grammar)
    for tool in tools:
        if keywords := unmasked_keywords(tool):
            print(f"cgen: the grammar leaves {', '.join(keywords)} in {tool.name!r} for you to check", file=sys.stderr)


def _standard_input() -> TextIO:
    """Set to read a pipe as a text file: UTF-8, with any line ends."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    return sys.stdin


def _opening(options: argparse.Namespace) -> list[dict[str, Any]]:
    return [{"role": "system", "content": options.system}] if options.system else []


def _request_options(options: argparse.Namespace, tools: "tuple[Tool, ...] | None" = None) -> dict[str, Any]:
    """Checked, with the `tools` if they are known: bad input should not wait for the model."""
    from cgen.core.request import Request
    from cgen_grammars import Turn

    settings = _given(options, "tool_choice", "max_tokens", "temperature", "seed", "reasoning_effort")
    request = Request.parse(settings, {})
    if tools is not None:
        _ = Turn.of(tools, request.tool_choice).schemas
    return settings


def _load(options: argparse.Namespace) -> "Engine":
    from cgen.engine import Engine

    return Engine(options.model, **_engine_options(options))


def _model(options: argparse.Namespace) -> str:
    if options.model is not None or options.upstream is None:
        return DEFAULT if options.model is None else options.model
    from cgen.upstream import find_server

    return find_server(options.upstream).model


def _template(options: argparse.Namespace) -> str | None:
    return options.chat_template and options.chat_template.read_text(encoding="utf-8-sig")


def _engine_options(options: argparse.Namespace) -> dict[str, Any]:
    given = _given(options, "revision", "upstream", "device", "dialect", "quantize", "disk_prefixes", *LIMITS)
    return given | {"chat_template": _template(options)}


def _given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


_COMMANDS = {
    "run": _run,
    "chat": _chat,
    "serve": _serve,
    "bench": _bench,
    "quantize": _quantize,
    "check": _check,
    "grammar": _grammar,
}
