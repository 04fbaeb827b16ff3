"""A Dialect and a Turn to the text of a grammar. It is the same for every tokenizer."""

import functools
import re
from dataclasses import replace

from cgen_grammars.cache import remembered
from cgen_grammars.errors import RequestError
from cgen_grammars.schema import Schema
from cgen_grammars.schema.budget import budget, compiling
from cgen_grammars.schema.pattern import escape
from cgen_grammars.syntax import JSON
from cgen_grammars.syntax.call_form import NAME_CHARACTER, Form, Markers
from cgen_grammars.syntax.declaration import Declaration
from cgen_grammars.syntax.rules import ANYTHING, Detail, Rules, either, literal
from cgen_grammars.syntax.slots import terminal, words
from cgen_grammars.turn import Turn

NO_FORCING = '%llguidance {"no_forcing": true}\n'
_MAX_FORCED = 16_000  # characters; llguidance works out all that is forced in one step, and holds the GIL
_MAX_RESPELLED = 50_000  # characters of schemas; a second syntax for them doubles the work of compiling
_SPACE = r"/[ \t\r\n]*/"
_SHORT_SPACE = r"/[ \n]{0,3}/"
_WORD_START = r"/[^\s<\[{]/"
_JSON_LEXEME = re.compile(r'"[^"]*"(?:: )?|, |[\[{]|[^"\[{,]+|.')


def build_grammar(dialect: Declaration, turn: Turn, detail: Detail = Detail.FULL) -> tuple[str, frozenset[str]]:
    """The grammar, and the keywords that it leaves to the check.

    Raises RequestError for a schema that is broken, unsatisfiable, too large or beyond the format.
    """
    with budget():
        grammar = Grammar(dialect, turn, Rules(detail))
        tools = tuple((name, schema.text) for name, schema in turn.schemas.items())
        choice = turn.choice, turn.named, tuple(grammar.schemas), turn.parallel, turn.builtin_tools
        settings = *choice, turn.reasoning, turn.must_speak, turn.continues
        key = ("grammar", dialect, detail.value, tools, turn.answer and turn.answer.key, *settings)
        header = NO_FORCING if grammar.most_forced > _MAX_FORCED else ""
        return remembered(key, lambda: (header + grammar.text(), frozenset(grammar.rules.left_out)))


class Grammar:
    def __init__(self, dialect: Declaration, turn: Turn, rules: Rules) -> None:
        self.dialect = dialect
        self.turn = turn
        self.answer = turn.answer
        self.rules = rules
        self.schemas = {tool.name: turn.schemas[tool.name] for tool in turn.callable_tools}
        if rules.detail == Detail.SYNTAX:
            self.schemas = dict.fromkeys(self.schemas, Schema("{}", "tools", only_objects=True))
            self.answer = self.answer and Schema("{}", "response_format")
        self.most_forced = 0
        for schema in filter(None, [*self.schemas.values(), self.answer]):
            schema.require_satisfiable()
            self.most_forced = max(self.most_forced, schema.shape.most_forced)
            rules.left_out |= schema.shape.left_out
        self.is_free = turn.choice != "required" and not self.answer
        self.ends_at_first_call = not turn.parallel or turn.named is not None
        self.ending = f"{literal(dialect.ending)}?" if dialect.ending else ""

    def _is_builtin(self, name: str) -> bool:
        return self.turn.builtin_tools is None or name in self.turn.builtin_tools

    @functools.cached_property
    def arguments(self) -> dict[Form, dict[str, str]]:
        """For each form that can be generated, the rule for the arguments of each tool that it can spell."""
        is_large = sum(len(schema.text) for schema in self.schemas.values()) > _MAX_RESPELLED
        forms = [self.dialect.form, *self.dialect.variants]
        forms += [form for form in self.dialect.respellings if not is_large or form.syntax == self.dialect.form.syntax]
        forms = [form for form in forms if not form.read_only and (self.is_free or not form.slip)]
        result: dict[Form, dict[str, str]] = {form: {} for form in forms}
        by_syntax = {form.syntax: [result[other] for other in forms if other.syntax == form.syntax] for form in forms}
        builtin = {id(result[form]) for form in forms if form.builtin}
        for syntax, tables in by_syntax.items():
            written: dict[str, str | None] = {}
            for name, schema in self.schemas.items():
                wanted = [table for table in tables if id(table) not in builtin or self._is_builtin(name)]
                if wanted and schema.text not in written:
                    with compiling(schema.owner):
                        written[schema.text] = syntax.rule(self.rules, schema)
                        self.rules.build_deferred()
                if (rule := written.get(schema.text)) is not None:
                    for table in wanted:
                        table[name] = rule
        for name, schema in self.schemas.items():
            if not any(name in table for table in result.values()):
                raise RequestError(f"{schema.owner}: {self.dialect.name} cannot spell a required key or its value")
        return {form: table for form, table in result.items() if table}

    @compiling("tools")
    def text(self) -> str:
        markers, rules = self.dialect.reasoning, self.rules
        body = rules.rule(self._free_body() if self.is_free else self._fixed_body())
        if not markers:
            return rules.text(body)
        # Free text takes up the whitespace after reasoning. Elsewhere it is fixed, and so forced.
        takes_space = self.is_free and not self._has_marked_answers
        after = "" if takes_space and not markers.after.strip() else literal(markers.after)
        if self.turn.reasoning == "off":
            return rules.text(body)
        reasoning = f"{rules.lazy_lexeme(f'{ANYTHING} {literal(markers.close)}')} {after} {body}"
        reasoning = either([reasoning, *self._reasoning_to_the_end(markers)])
        if self.turn.reasoning == "open":
            return rules.text(reasoning)
        opener = rules.lexeme(f"{_SHORT_SPACE if takes_space else literal(markers.before)} {literal(markers.open)}")
        declined = f"| {rules.lexeme(f'{_SHORT_SPACE} {literal(markers.close)}')} {after} {body}" if takes_space else ""
        return rules.text(f"{opener} {reasoning} | {body} {declined}")

    def _reasoning_to_the_end(self, markers: Markers) -> list[str]:
        """Reasoning may stop unclosed after what looks like a call. It may only mention one, so it is not masked."""
        forms = [form for form in self.arguments if not form.unmarked]
        if not forms or not self.is_free:
            return []
        starts = either(literal(form.trigger) for form in forms)
        ends = either(terminal(words("}" + form.tail + form.close)[-1]) for form in forms)
        unclosed = f"~({ANYTHING} {literal(markers.close)} {ANYTHING})"
        return [self.rules.lexeme(f"({ANYTHING} {starts} {ANYTHING} {ends} {_SHORT_SPACE}) & {unclosed}")]

    @property
    def _has_marked_answers(self) -> bool:
        return bool(self.dialect.answer and not self.dialect.answer.optional)

    def _fixed_body(self) -> str:
        """Calls or a JSON answer, with no text around them."""
        options, preamble = self._blocks(), self.dialect.preamble
        if options and preamble and self.dialect.answer and preamble.open == self.dialect.answer.open:
            # Such a model may open its text before any call, and then has to leave it empty.
            options.append(" ".join([*map(literal, (preamble.open, preamble.close, preamble.after)), either(options)]))
        if self.answer and self.turn.choice != "required":
            with compiling(self.answer.owner):
                value = JSON.value_rule(self.rules, self.answer.shape)
                self.rules.build_deferred()
            marked = [f"{literal(markers.open)} {value} {literal(markers.close)}" for markers in self.dialect.answers]
            options += marked if self._has_marked_answers else [value]
        return f"{either(options)} {self.ending}"

    def _free_body(self) -> str:
        dialect, rules = self.dialect, self.rules
        if dialect.answer and self._has_marked_answers:
            if self.turn.continues:
                return f"{self._marked_text(replace(dialect.answer, open=''))} {self.ending}"
            options = [*self._blocks(), *map(self._marked_text, dialect.answers)]
            if dialect.preamble and self.arguments:
                options.append(f"{self._marked_text(dialect.preamble)} {either(self._blocks())}")
            return f"{either(options)} {self.ending}"

        live = dict.fromkeys(form.trigger for form in self.arguments if not form.unmarked)
        live |= {code.marker: None} if (code := dialect.bare_code) and self._bare_code() else {}
        reserved_starts = [] if self.turn.continues else self._reserved_starts()
        text = self._text([trigger for trigger in dialect.triggers if trigger not in live], reserved_starts)
        options = [rules.lexeme(text)]
        for trigger in live:
            lead = rules.lazy_lexeme(f"{text} {literal(trigger)}")
            options.append(f"{lead} {either(self._after_trigger(trigger))} {self.ending}")
        if not self.turn.continues:
            options += [self._unmarked_block(form, _SHORT_SPACE) for form in self.arguments if form.unmarked]
        return " | ".join(options)

    def _text(self, forbidden: list[str], reserved_starts: list[str]) -> str:
        """Any text that holds none of `forbidden` and begins with none of `reserved_starts`."""
        parts = [f"({_SHORT_SPACE} {_WORD_START} {ANYTHING})" if self.turn.must_speak else ANYTHING]
        parts += [f"~({ANYTHING} {either(map(literal, forbidden))} {ANYTHING})"] if forbidden else []
        parts += [f"~({_SPACE} {either(reserved_starts)} {ANYTHING})"] if reserved_starts else []
        return "(" + " & ".join(parts) + ")"

    def _marked_text(self, markers: Markers) -> str:
        closers = [closer for closer in self.dialect.closers if closer != markers.close]
        text = self._text([*self.dialect.triggers, *closers], [])
        rest = self.rules.lazy_lexeme(f"{text} {literal(markers.close)}") if markers.close else self.rules.lexeme(text)
        return f"{literal(markers.open)} {rest} {literal(markers.after)}"

    def _reserved_starts(self) -> list[str]:
        """Beginnings that the parser would take for reasoning or for a call."""
        markers = self.dialect.reasoning
        starts = [literal(markers.open)] if markers else []
        starts += [literal(markers.close)] if markers and self.turn.reasoning == "optional" else []
        odd_names = [tool.name for tool in self.turn.tools if not re.fullmatch(NAME_CHARACTER + "+", tool.name)]
        for form in self.dialect.forms:
            if form.unmarked and self.turn.tools:
                start = form.open + form.head
                before_name = start.partition("$name")[0]
                # Committing before the name lets the mask rule out invented names, but a lone bracket is too little.
                if self.arguments and re.search(r"\w", before_name):
                    start = before_name
                name = "|".join(
                    [NAME_CHARACTER.replace("/", r"\x2f") + "+", *(escape(form.spell(n)) for n in odd_names)]
                )
                parts = [
                    f"/{name}/" if word[0] == "$" and word[1:].isalpha() else terminal(word) for word in words(start)
                ]
                starts.append(f" {_SPACE} ".join(parts))
        return starts

    def _blocks(self) -> list[str]:
        """Every block of calls, from its first character."""
        options = [self._unmarked_block(form) for form in self.arguments if form.unmarked]
        leads = {
            form.trigger: (form.open + form.call).partition(form.trigger)[0]
            for form in reversed(self.arguments)  # the first form's lead is the one that stays
            if not form.unmarked
        }
        return options + [
            f"{literal(lead + trigger)} {either(self._after_trigger(trigger))}" for trigger, lead in leads.items()
        ]

    def _after_trigger(self, trigger: str) -> list[str]:
        options = []
        for form in self.arguments:
            if not form.unmarked and form.trigger == trigger:
                start = (form.open + form.head).partition(trigger)[2].partition("$name")[0]
                options.append(f"{self.rules.lexeme(terminal(start))} {self._named_call(form)} {self._rest(form)}")
                if form.may_be_empty and self.turn.choice == "auto" and not self.answer:
                    options.append(literal((form.open + form.close).partition(trigger)[2]))
        if self.dialect.bare_code and self.dialect.bare_code.marker == trigger and (code := self._bare_code()):
            options.append(code)
        return options

    def _bare_code(self) -> str | None:
        code = self.dialect.bare_code
        if not code or code.tool not in self.schemas or not self._is_builtin(code.tool):
            return None
        if not any(
            code.key in shape.properties and shape.required <= {code.key} for shape in self.schemas[code.tool].objects
        ):
            return None
        return self.rules.lexeme(f"/(?s:.+)/ & ~(/{code.not_code.replace('{0,256}', '*')}/ {ANYTHING})")

    def _unmarked_block(self, form: Form, lead: str = "") -> str:
        calls = []
        for name, arguments in self.arguments[form].items():
            if self.answer and self.turn.choice != "required" and (form.open + form.head)[0] in "[{":
                # A JSON answer may begin as the call does, so both must be cut into the same lexemes.
                pieces = _JSON_LEXEME.findall(form.open + form.head)
                head = " ".join(self.rules.lexeme(terminal(piece, form.spell(name))) for piece in pieces)
            else:  # one lexeme, which outlasts any free text that begins the same way
                head = self.rules.lexeme(f"{lead} {terminal(form.open + form.head, form.spell(name))}")
            calls.append(f"{head} {arguments} {self._tail(form, name)}")
        return f"{self.rules.rule(' | '.join(calls))} {self._rest(form)}"

    def _named_call(self, form: Form) -> str:
        """A call from its name, or else from its arguments, to its end."""
        from_name = "".join(form.head.partition("$name")[1:])
        calls = (
            f"{self.rules.lexeme(terminal(from_name, form.spell(name)))} {arguments} {self._tail(form, name)}"
            for name, arguments in self.arguments[form].items()
        )
        return self.rules.rule(" | ".join(calls))

    def _tail(self, form: Form, name: str) -> str:
        """Its leading space is a lexeme of its own, since another spelling may have that space between arguments."""
        tail = form.tail.lstrip()
        return f"{literal(form.tail.removesuffix(tail))} {self.rules.lexeme(terminal(tail, form.spell(name)))}"

    def _rest(self, form: Form) -> str:
        """All that follows a block's first call. The model may stop before the space at its end, or after it."""
        close = form.close.rstrip()
        if self.ends_at_first_call:
            return literal(close)
        end = literal(close) + (f" {literal(form.close.removeprefix(close))}?" if close != form.close else "")
        if self.dialect.max_calls:
            return end
        start = self.rules.lexeme(terminal(form.separator + form.head.partition("$name")[0]))
        return f"({start} {self._named_call(form)})* {end}"
