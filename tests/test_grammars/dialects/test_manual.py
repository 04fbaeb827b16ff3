"""The table in docs/dialects.md is true. Run this file to rewrite it."""

import re
from pathlib import Path

from cgen_grammars.dialects.builtin import DIALECTS

PAGE = Path(__file__).parents[3] / "docs" / "dialects.md"
TABLE = re.compile(r"(?s)(?<=<!-- table -->\n).*(?=<!-- end of table -->)")


def code(*texts):
    spans = (text.replace("|", r"\|").replace("\n", "↵").strip() for text in texts)
    return " ".join(f"`` {span} ``" if "`" in span else f"`{span}`" for span in spans)


def table():
    rows = [["Dialect", "Aliases", "Syntax", "A call", "Calls a turn", "Reasoning"], ["---"] * 6]
    for dialect in DIALECTS:
        example = dialect.render([{"name": "f", "arguments": {"k": "v"}}])
        reasoning = code(dialect.reasoning.open, dialect.reasoning.close) if dialect.reasoning else ""
        syntax = type(dialect.form.syntax).__name__
        calls = "one" if dialect.max_calls else "many"
        rows.append([code(dialect.name), code(*dialect.aliases), syntax, code(example), calls, reasoning])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_table_follows_the_declarations():
    assert TABLE.search(PAGE.read_text(encoding="utf-8"))[0] == table()


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text(encoding="utf-8")), encoding="utf-8")
