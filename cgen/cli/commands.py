"""The `cgen` command. Each subcommand imports what it needs, so that `--help` answers at once."""

import argparse
import io
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cgen.defaults import DEFAULT

LIMITS = {
    "max_context": "most tokens in one request",
    "kv_memory": "bytes for the KV cache",
    "prefix_cache_tokens": "tokens of finished requests kept for reuse",
    "threads": "CPU threads",
    "max_batch": "most requests in one pass",
    "max_queue": "most requests that wait",
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    from cgen.errors import ModelError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a pipe's own encoding may not hold the reply
    try:
        options.command(options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ModelError, ValueError, OSError) as error:
        print(f"cgen: {error}", file=sys.stderr)
        return 1
    return 0


def _run(options: argparse.Namespace) -> None:
    from cgen.cli.tool_file import read_tools
    from cgen.core.request import Request
    from cgen_grammars import Turn

    tools = read_tools(options.tools) if options.tools else ()
    settings = {name: getattr(options, name) for name in ("tool_choice", "max_tokens", "temperature", "seed")}
    Turn.of(tools, Request.parse(settings, {}).tool_choice)  # bad input should not wait for the model
    messages = [{"role": "system", "content": options.system}] if options.system else []
    messages.append({"role": "user", "content": options.question})

    from rich.console import Console

    from cgen.cli.terminal import explain, print_stream
    from cgen.engine import Engine

    with Engine(options.model, **_engine_options(options)) as engine:
        if options.json or options.explain:
            reply = engine.generate(messages, tools, **settings)
        else:
            reply = print_stream(engine.stream(messages, tools, **settings))
        if options.explain:
            explain(Console(soft_wrap=True, stderr=options.json), engine.render(messages, tools, **settings), reply)
    if options.json:
        print(json.dumps(reply.message, ensure_ascii=False))
    if reply.finish_reason == "length":
        print(f"cgen: the reply was cut off after {reply.usage.completion_tokens} tokens", file=sys.stderr)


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
    serve(options.model, options.host, options.port, keys, options.allow_unauthenticated, **settings)


def _quantize(options: argparse.Namespace) -> None:
    from cgen.quantize import quantize

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinding removes what was written so far
    print(f"Wrote {quantize(options.model, options.folder, options.revision)}")


def _check(options: argparse.Namespace) -> None:
    from cgen.cli.tool_file import read_tools

    tools = read_tools(options.tools) if options.tools else ()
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


def _template(options: argparse.Namespace) -> str | None:
    return options.chat_template and options.chat_template.read_text(encoding="utf-8-sig")


def _engine_options(options: argparse.Namespace) -> dict[str, Any]:
    names = ["revision", "device", "dialect", "quantize", *LIMITS]
    return {"chat_template": _template(options)} | {
        name: value for name in names if (value := getattr(options, name, None)) is not None
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cgen", description="Tool calls that always parse, from FP8 models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run = commands.add_parser("run", help="answer one question")
    serve = commands.add_parser("serve", help="serve OpenAI's and Anthropic's protocols")
    quantize = commands.add_parser("quantize", help="write a compressed-tensors FP8-Dynamic checkpoint")
    check = commands.add_parser("check", help="report how a model would run, without loading its weights")
    grammar = commands.add_parser("grammar", help="print a model's tool-call grammar for another llguidance engine")
    functions = {run: _run, serve: _serve, quantize: _quantize, check: _check, grammar: _grammar}
    for command, function in functions.items():
        command.set_defaults(command=function)
        command.add_argument("--revision", metavar="REV", help="a commit, tag or branch of a hub model")

    run.add_argument("question")
    for command in (quantize, check, grammar):
        command.add_argument("model", help="a hub name or a folder")
    quantize.add_argument("folder", help="a folder that does not exist yet")
    for command in (run, check, grammar):
        command.add_argument(
            "--tools", type=Path, required=command is grammar, metavar="FILE", help="OpenAI or MCP tools as JSON"
        )
    for command in (run, grammar):
        command.add_argument("--tool-choice", metavar="C", help="auto (the default), none, required or a tool's name")
    grammar.add_argument("--one-call", action="store_true", help="end the turn after one call")
    grammar.add_argument("--reasoning", choices=["optional", "open", "off"], help="default: as the template leaves it")
    run.add_argument("--system", metavar="TEXT", help="a system message")
    run.add_argument("--max-tokens", type=int, metavar="N")
    run.add_argument("--temperature", type=float, metavar="T")
    run.add_argument("--seed", type=int, metavar="N")
    run.add_argument("--json", action="store_true", help="print only the assistant message")
    run.add_argument("--explain", action="store_true", help="show the prompt, each token's origin and the parsed calls")
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    serve.add_argument(
        "--api-key",
        action="extend",
        nargs="+",
        metavar="KEY",
        help="one or more; default: $CGEN_API_KEY and the comma-separated $CGEN_API_KEYS, which other users cannot see",
    )
    serve.add_argument(
        "--served-model-name", nargs="+", metavar="NAME", help="names that the model answers to; default: its own"
    )
    serve.add_argument("--allow-unauthenticated", action="store_true", help="listen beyond loopback without a key")
    for command in (run, serve, check, grammar):
        command.add_argument("--dialect", metavar="NAME", help="default: found from the chat template")
        command.add_argument("--chat-template", type=Path, metavar="FILE", help="replaces the model's own")
    for command in (run, serve):
        command.add_argument("--model", default=DEFAULT, help="a hub name or a folder; default: %(default)s")
        command.add_argument("--device", help="auto (the default), cpu, cuda or cuda:N")
        command.add_argument(
            "--no-quantize", dest="quantize", action="store_false", help="keep the model's own precision"
        )
    for name, meaning in LIMITS.items():
        for command in (run, serve) if name in ("max_context", "kv_memory", "threads") else (serve,):
            command.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=meaning)
    return parser
