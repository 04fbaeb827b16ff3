"""A custom tool's grammar: what the mask allows, and what the check lets through."""

import json

import pytest

from cgen_grammars import Constraint, RequestError, Turn, Vocabulary, catalog, prepare_tools
from cgen_grammars.schema.lark import MAX_PARTS

EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?  // comments and aliases mean nothing
?edit: "add " NAME LF line~1..2 -> addition
    | "drop"i " " NAME [" " INT] LF
line: "+" /(.*)/ LF
NAME: ("a".."z" | "/" | "#"){1,8}
%import common.LF
%import common (INT)
"""
SUMS = """
start: sum
sum: term ("+" term)*
term: NUMBER | "(" sum ")"
%import common.NUMBER
%ignore " "
"""


def custom(definition, syntax="lark"):
    form = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": "run", "format": form}}


def verdicts(tool, text, dialect):
    """Whether the mask allows this input, and whether the check does."""
    tools, dialect = prepare_tools([tool]), catalog.find(dialect)
    turn, arguments = Turn(tools, named="run", reasoning="off"), {"input": text}
    written = dialect.render([{"name": "run", "arguments": arguments}], tools).strip()
    is_allowed = Constraint(Vocabulary.of_bytes(), dialect, turn).accepts(list(written.encode()))
    return is_allowed, turn.schemas["run"].find_fault(json.dumps(arguments)) is None


@pytest.mark.parametrize("dialect", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize(
    ("tool", "valid", "masked", "checked"),
    [
        (
            custom(EDITS),
            ['BEGIN\nadd a/#\n+say "é" \\\n+\nDrOp b 12\nEND\n', "BEGIN\ndrop b\nEND"],
            ["BEGIN\nEND", "BEGIN\nadd a\n+1\n+2\n+3\nEND", "BEGIN\ndrop B\nEND", "BEGIN\ndrop b\nEND!"],
            [],
        ),
        (custom(SUMS), ["1", "1.5 + (2 + (3))"], ["", "1 +", "(x)"], ["(1 +)", "((1)"]),
        (custom(r"\d{2}/\d{2}|today", "regex"), ["03/09", "today"], ["3/9", "today!", "a03/09"], []),
        (custom("(?i)yes|[[:digit:]]", "regex"), ["YES", "4"], [], ["no"]),
        ({"type": "custom", "name": "run"}, ["", "any\ntext"], [], []),
    ],
    ids=["regular", "recursive", "regex", "rust only", "free"],
)
def test_no_valid_text_is_masked_and_no_invalid_one_passes(tool, valid, masked, checked, dialect):
    for texts, expected in [(valid, (True, True)), (masked, (False, False)), (checked, (True, False))]:
        assert {text: verdicts(tool, text, dialect) for text in texts} == dict.fromkeys(texts, expected)


def test_a_grammar_that_doubles_at_each_rule_is_cheap():
    rules = "".join(f"r{n}: r{n + 1} | r{n + 1} r{n + 1}\n" for n in range(40))
    assert verdicts(custom(f'start: r0\n{rules}r40: "a"'), "aaa", "hermes") == (True, True)


def test_the_model_is_shown_the_grammar():
    (tool,) = prepare_tools([custom(SUMS)])
    assert SUMS in tool.declaration["parameters"]["properties"]["input"]["description"]


@pytest.mark.parametrize(
    ("tool", "mention"),
    [
        (custom("start: missing"), "'run'.*missing"),
        (custom("(", "regex"), "'run'.*cannot be used"),
        (custom('start: %json {"type": "string"}'), "'run'.*%json"),
        (custom("start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(MAX_PARTS))), "'run'.*definitions"),
        (custom("start: A\nA: /a+/ & /.a/"), "'run'.*&"),
        (custom("start: " + "/\\" * 50_000), "'run'.*cannot be used"),
        (custom("a", "ebnf"), r"tools\[0\].format"),
    ],
)
def test_a_bad_grammar_is_refused(tool, mention):
    with pytest.raises(RequestError, match=mention):
        verdicts(tool, "a", "hermes")


def test_the_longest_chain_of_rules_compiles():
    rules = "".join(f'r{n}: "a" r{n + 1}?\n' for n in range(MAX_PARTS - 2))
    assert verdicts(custom(f'start: r0\n{rules}r{MAX_PARTS - 2}: "a"'), "aa", "hermes") == (True, True)
