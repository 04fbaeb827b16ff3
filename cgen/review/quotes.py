"""A quote that the model meant as text, and did not escape. The mask would end the string there."""

import json
import re

_ENDS_A_STRING = re.compile(r'(?:[^"]*+"(?:[^"\\]++|\\.)*+")+').fullmatch
_strings_in = re.compile(r'"(?:[^"\\]++|\\.)*+"').findall
_AFTER_STRING = re.compile(rb" *[,:)\]}<\n]").match
_BEFORE_QUOTATION = tuple(" \t\n([{=:")
_MATCHED = 8  # characters before a mark, by which it is found in the question


def may_be_inner(token: bytes, arguments: str, question: str) -> bool:
    """Whether `token`, with which a string of the JSON `arguments` has just ended, is worth a pass to find out."""
    if not _ENDS_A_STRING(arguments):
        return False
    mark, value = chr(token[-1]), json.loads(_strings_in(arguments)[-1])
    at = question.find(value[-_MATCHED:] + mark) if value else -1
    opens_in_question = at >= 0 and question.count(mark, 0, at + len(value[-_MATCHED:])) % 2 == 0
    return value.endswith(_BEFORE_QUOTATION) or value.count(mark) % 2 == 1 or opens_in_question


def goes_on(token: bytes) -> bool:
    """Whether the token after a quote is more of the string."""
    return not _AFTER_STRING(token)
