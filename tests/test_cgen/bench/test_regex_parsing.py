import json

import pytest

from cgen.bench.regex_parsing import extract

CALL = {"name": "f", "arguments": {"x": "a; b"}}
TEXT = json.dumps(CALL)
LLAMA = TEXT.replace("arguments", "parameters")


@pytest.mark.parametrize(
    ("dialect", "text", "expected"),
    [
        ("smollm2", f"<tool_call>[{TEXT}, {TEXT}]</tool_call>", [CALL, CALL]),
        ("smollm2", f"Sure. <tool_call>{TEXT}</tool_call> Done.", [CALL]),
        ("smollm2", "<tool_call>[]</tool_call>", []),
        ("smollm2", f"```json\n[{TEXT}]\n```", [CALL]),
        ("hermes", f"<tool_call>\n{TEXT}\n</tool_call>\n<tool_call>\n{TEXT}", [CALL, CALL]),
        ("hermes", f"<think><tool_call>no</think><tool_call>{TEXT}</tool_call>", [CALL]),
        ("hermes", f"<tool_call>{json.dumps(CALL | {'arguments': json.dumps(CALL['arguments'])})}", [CALL]),
        ("hermes", "It is {probably} raining.", []),
        ("hermes", f"<tool_call>{TEXT[:-1]}</tool_call>", None),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>', None),
        ("hermes", "<tool_call>3</tool_call>", None),
        ("llama3_json", LLAMA, [CALL]),
        ("llama3_json", f"<|python_tag|>{LLAMA}; {LLAMA}", [CALL, CALL]),
        ("llama3_json", "No tool fits.", []),
    ],
)
def test_extraction(dialect, text, expected):
    assert extract(text, dialect, []) == expected


def test_repair_reads_what_json_cannot():
    text = "<tool_call>[{'name': 'f', 'arguments': {'x': 'a; b',}}</tool_call>"
    assert extract(text, "smollm2", []) is None
    assert extract(text, "smollm2", [], repair=True) == [CALL]
