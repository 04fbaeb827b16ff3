"""What the `cgen` command takes."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cgen.cli import cache
from cgen.defaults import DEFAULT

LIMITS = {
    "max_context": "most tokens in one request",
    "kv_memory": "bytes for the KV cache",
    "prefix_cache_tokens": "tokens of finished requests kept for reuse",
    "threads": "CPU threads",
    "max_batch": "most requests in one pass",
    "max_queue": "most requests that wait",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # too slow to import for every command

        print(f"cgen {version('cgen-engine')}")
        parser.exit()


def natural(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def positive(text: str) -> int:
    if not natural(text):
        raise ValueError(text)
    return int(text)


def build_parser(functions: Mapping[str, Callable[[argparse.Namespace], None]]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cgen", description="Tool calls that always parse, from FP8 models.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run = commands.add_parser("run", help="answer one question, or a file of requests")
    chat = commands.add_parser("chat", help="talk to a model that can run your tools")
    serve = commands.add_parser("serve", help="serve OpenAI's and Anthropic's protocols")
    bench = commands.add_parser("bench", help="compare cgen with regex-only parsing")
    quantize = commands.add_parser("quantize", help="write a compressed-tensors FP8-Dynamic checkpoint")
    check = commands.add_parser("check", help="report how a model would run, without loading its weights")
    grammar = commands.add_parser("grammar", help="print a model's tool-call grammar for another llguidance engine")
    for name, command in commands.choices.items():
        command.set_defaults(command=functions[name])
        command.add_argument("--revision", metavar="REV", help="a commit, tag or branch of a hub model")

    asked = run.add_mutually_exclusive_group(required=True)
    asked.add_argument("question", nargs="?", help="- reads it from standard input")
    asked.add_argument(
        "--requests", type=Path, metavar="FILE", help="JSON Lines, each with messages, tools and options"
    )
    run.add_argument("--out", type=Path, metavar="FILE", help="for the replies to --requests; naming it again resumes")
    chat.add_argument("--mcp", type=Path, metavar="CONFIG", help='MCP servers to use, as {"mcpServers": ...}')
    chat.add_argument("-y", "--yes", action="store_true", help="run calls without asking")
    chat.add_argument("--max-steps", type=positive, default=8, metavar="N", help="rounds of calls for one message (8)")
    bench.add_argument(
        "--requests", type=Path, metavar="FILE", help="JSON Lines, each with messages, tools and perhaps answers"
    )
    bench.add_argument("--count", type=positive, metavar="N", help="only the first N requests")
    bench.add_argument("--cached", action="store_true", help="time each request with its tools already read")
    bench.add_argument("--out", type=Path, metavar="FOLDER", help="default: a new one here; naming it again resumes")
    for command in (quantize, check, grammar):
        command.add_argument("model", help="a hub name or a folder")
    quantize.add_argument("folder", help="a folder that does not exist yet")
    for command in (run, chat, bench, check, grammar):
        command.add_argument(
            "--tools",
            type=Path,
            required=command is grammar,
            metavar="FILE",
            help="OpenAI or MCP tools as JSON, or a Python file of functions",
        )
    for command in (run, grammar):
        command.add_argument("--tool-choice", metavar="C", help="auto (the default), none, required or a tool's name")
    grammar.add_argument("--one-call", action="store_true", help="end the turn after one call")
    grammar.add_argument("--reasoning", choices=["optional", "open", "off"], help="default: as the template leaves it")
    for command in (run, chat):
        command.add_argument("--system", metavar="TEXT", help="a system message")
    for command in (run, chat, bench):
        command.add_argument("--max-tokens", type=int, metavar="N", help="most tokens in a reply")
        command.add_argument("--temperature", type=float, metavar="T")
        command.add_argument("--seed", type=int, metavar="N")
        command.add_argument("--reasoning-effort", metavar="E", help="none, low, medium or high")
    bench.set_defaults(max_tokens=256)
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
    for command in (run, chat, serve, bench, check, grammar):
        command.add_argument("--dialect", metavar="NAME", help="default: found from the chat template")
        command.add_argument("--chat-template", type=Path, metavar="FILE", help="replaces the model's own")
    for command in (run, chat, serve, bench):
        command.add_argument("--model", help=f"a hub name or a folder; default: {DEFAULT}, or that of --upstream")
        command.add_argument(
            "--upstream",
            metavar="URL",
            help="a vLLM or SGLang server that runs the model; its key goes in $CGEN_UPSTREAM_API_KEY",
        )
        command.add_argument("--device", help="auto (the default), cpu, cuda or cuda:N")
        command.add_argument(
            "--no-quantize", dest="quantize", action="store_false", help="keep the model's own precision"
        )
    for command in (run, chat, serve):
        command.add_argument(
            "--disk-prefixes",
            choices=["none", "tools", "system"],
            help="what a later start need not read again: tool lists (the default), or system messages too",
        )
    for name, meaning in LIMITS.items():
        for command in (run, chat, serve, bench) if name in ("max_context", "kv_memory", "threads") else (serve,):
            command.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=meaning)
    cache.add_command(commands)
    return parser
