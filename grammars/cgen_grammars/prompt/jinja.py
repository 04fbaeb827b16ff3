"""Run a jinja2 chat template in a sandbox, with the settings and helpers that transformers gives it."""

import functools
import json
import types
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.visitor
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cgen_grammars.errors import RequestError


def run_template(source: str, variables: Mapping[str, Any]) -> str:
    """The template's text for `variables`, which hold only plain JSON data."""
    template = _compile(source)
    try:
        return template.render({"tools": None, "documents": None, **variables})
    except Exception as error:  # a template is a program: it can raise anything
        raise RequestError(f"messages: the chat template cannot render this request: {error}") from error


def check_template(source: str) -> None:
    _compile(source)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and writes nothing of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _OwnList(list[Any]):
    """A list that a template began empty. It may change that one, as Kimi K2's does."""


class _OwnLists(jinja2.visitor.NodeTransformer):
    def visit_List(self, node: jinja2.nodes.List) -> jinja2.nodes.Node:
        made = jinja2.nodes.Call(jinja2.nodes.Name("_own_list", "load"), [], [], None, None, lineno=node.lineno)
        return self.generic_visit(node) if node.items else made


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) is _OwnList and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    # jinja2's own filter escapes HTML and sorts keys, which is not the text that models were trained on.
    value = list(value) if isinstance(value, types.GeneratorType) else value  # as `map` gives
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
    sandbox.filters["tojson"] = _tojson
    sandbox.globals["_own_list"] = _OwnList
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return sandbox.from_string(_OwnLists().visit(sandbox.parse(source)).set_environment(sandbox))
    except jinja2.TemplateSyntaxError as error:
        raise RequestError(f"chat_template: line {error.lineno}: {error.message}") from error
