"""The manual's examples run as they are written, on the default model, and its links resolve.

These are substituted, to save time and to stay on this machine:
- One engine of the default model serves every `Engine(...)`, whose arguments are only checked, and is never closed.
- transformers' `from_pretrained` gets SmolLM2-135M, and outlines does not compile.
- A `timeout` is ten minutes, so that a busy machine fails nothing.
- `cgen serve` and Ray's `serve.run` start nothing, and a URL leads to a server over the one engine.
"""

import ast
import asyncio
import inspect
import re
import shlex
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import cgen
import cgen.engine
import cgen.kept
import cgen.server
from bench.harness.http_server import running
from cgen.cli.commands import main
from cgen_grammars import catalog
from tiny import SMALL

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")  # Ray raises them
BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def blocks(page, language):
    return [code for kind, code in BLOCK.findall(page.read_text(encoding="utf-8")) if kind == language]


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


class SharedEngine(cgen.engine.Engine):
    def close(self, grace=0):
        """It outlives each example."""


@pytest.fixture(scope="module")
def engine():
    engine = SharedEngine()
    yield engine
    super(SharedEngine, engine).close()


@pytest.fixture(scope="module")
def url(engine):
    with running(cgen.server.create_app(engine)) as url:
        yield url


@pytest.fixture
def stand_ins(engine, monkeypatch, tmp_path):
    signature = inspect.signature(cgen.Engine)

    def shared_engine(*arguments, **options):
        bound = signature.bind(*arguments, **options)
        cgen.engine.Limits.parse(bound.arguments.get("limits", {}))
        return engine

    monkeypatch.setattr(cgen.engine, "Engine", shared_engine)
    monkeypatch.setattr("cgen.kept.Engine", shared_engine)
    monkeypatch.setattr("cgen.kept._last_engine", None)
    monkeypatch.setattr(cgen.server, "serve", inspect.signature(cgen.server.serve).bind)
    monkeypatch.setattr("ray.serve.run", Mock())
    monkeypatch.setattr(catalog, "_BY_NAME", dict(catalog._BY_NAME))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setenv("CGEN_API_KEY", "secret")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    monkeypatch.chdir(tmp_path)
    with torch.compiler.set_stance("force_eager"):  # outlines would compile its masking for half a minute
        yield


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_python_runs_from_top_to_bottom(page, stand_ins, url, capsys):
    namespace = {"__name__": "example"}
    for source in blocks(page, "python"):
        source = source.replace(f'from_pretrained("{cgen.DEFAULT}"', f'from_pretrained("{SMALL}"')
        source = re.sub(r"timeout=\d+", "timeout=600", re.sub(r"http://[\w.]+:\d+", url, source))
        code = compile(source, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, namespace)):
            asyncio.run(result)
        printed = capsys.readouterr().out.splitlines()
        for shown in re.findall(r"(?m)^print\(.*\)  # (.*)", source):
            assert shown in printed


@pytest.mark.parametrize(
    "line",
    sorted(
        {
            line
            for page in PAGES
            for block in blocks(page, "sh")
            for line in block.replace("\\\n", "").splitlines()
            if line.startswith("cgen ")
        }
    ),
)
def test_a_command_succeeds(line, stand_ins, capsys):
    words = shlex.split(line.partition(" > ")[0], comments=True)[1:]
    assert main(words) == 0, capsys.readouterr().err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(file))
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], target


def test_the_dialects_that_the_vllm_page_names_exist():
    section = (ROOT / "docs" / "vllm.md").read_text(encoding="utf-8").split("## ")[1]
    rows = re.findall(r"(?m)^\| (`[^-].*) \| (.*) \|$", section)
    assert rows
    for parsers, dialects in rows:
        for name in re.findall(r"`(\w+)`", parsers if "same name" in dialects else dialects):
            assert (cgen.dialect(name).name != name) == ("alias" in dialects)
