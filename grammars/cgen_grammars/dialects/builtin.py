"""The built-in dialects. Data only."""

from dataclasses import replace
from typing import Any

from cgen_grammars.dialects.dialect import Dialect
from cgen_grammars.syntax import JSON, JSON_WORDS, PYTHON, PYTHON_WORDS, Keywords, Literals, Nested, Quote, Tagged
from cgen_grammars.syntax.call_form import BareCode, Form, Markers

_CALL = '{"name": "$name", "arguments": $arguments}'
_NAME_LAST = '{"arguments": $arguments, "name": "$name"}'

_THINK = Markers("<think>", "</think>")
_THINK_LINE = replace(_THINK, after="\n")
_THINK_PARAGRAPH = replace(_THINK, after="\n\n")

_IM_END = ("<|im_end|>",)
_GLM_STOPS = ("<|observation|>", "<|user|>")
_DEEPSEEK_STOPS = ("<｜end▁of▁sentence｜>",)
_LLAMA3_STOPS = ("<|eot_id|>", "<|eom_id|>")


def _forgiving(name: str, form: Form, **fields: Any) -> Dialect:
    """A dialect whose calls count without their first marker too."""
    return Dialect(name, form, variants=form.without_opener(), **fields)


def _array(opener: str, closer: str = "", call: str = _CALL) -> Form:
    return Form(call, open=opener + "[", separator=", ", close="]" + closer)


# A. JSON in tags

_LLAMA3_CALLS = (
    '{"name": "$name", "parameters": $arguments}',
    '{"type": "function", "name": "$name", "parameters": $arguments}',
)


def _llama3(*calls: str) -> tuple[Form, ...]:
    return tuple(
        Form(call, open=tag, separator="; ", unmarked=not tag) for tag in ("", "<|python_tag|>") for call in calls
    )


_LLAMA3_FORMS = _llama3(*_LLAMA3_CALLS)
_HERMES = Form(f"<tool_call>\n{_CALL}\n</tool_call>", separator="\n")
_MISTRAL_CALL = '{"name": "$name", "arguments": $arguments, "id": "$id"}'
_GRANITE_VALUES = Literals(indent_level=2)

_JSON_IN_TAGS = (
    Dialect(
        "hermes",
        _HERMES,
        variants=(Form(f"<tool_call>\n{_NAME_LAST}\n</tool_call>", separator="\n", read_only=True),),
        respellings=(replace(_HERMES, separator="", close="\n\n"),),
        reasoning=_THINK_PARAGRAPH,
        stop_tokens=_IM_END,
        aliases=("qwen3_json", "granite4", "ripple"),
    ),
    Dialect(
        "glm5_json",
        Form(f"<|tool_call|>\n{_CALL}\n<|end_tool_call|>", separator="\n"),
        reasoning=_THINK_LINE,
        stop_tokens=_GLM_STOPS,
    ),
    Dialect(
        "llama3_json",
        _LLAMA3_FORMS[0],
        variants=_LLAMA3_FORMS[1:],
        respellings=_llama3(_CALL),
        stop_tokens=_LLAMA3_STOPS,
        aliases=("llama4_json",),
    ),
    Dialect(
        "minimax",
        Form(_CALL, open="<tool_calls>\n", separator="\n", close="\n</tool_calls>"),
        reasoning=_THINK_LINE,
        stop_tokens=("<end_of_sentence>",),
    ),
    Dialect("smollm2", replace(_array("<tool_call>", "</tool_call>"), may_be_empty=True), stop_tokens=_IM_END),
    Dialect(
        "hunyuan_a13b",
        _array("<tool_calls>", "</tool_calls>"),
        reasoning=replace(_THINK, after="\n<answer>\n"),
        answer=Markers("助手：", optional=True),
        ending="\n</answer>",
        stop_tokens=("<|eos|>",),
    ),
    Dialect(
        "mistral",
        _array("[TOOL_CALLS]", call=_MISTRAL_CALL),
        variants=(_array("[TOOL_CALLS]"), _array("[TOOL_CALLS] ")),
        respellings=(_array("[TOOL_CALLS] ", call=_MISTRAL_CALL),),
        stop_tokens=("</s>",),
    ),
    Dialect(
        "granite",
        Form(
            '\n    {\n        "name": "$name",\n        "arguments": $arguments\n    }',
            _GRANITE_VALUES,
            open="<|tool_call|>[",
            separator=",",
            close="\n]",
        ),
        variants=(
            replace(_array("<|tool_call|>"), syntax=_GRANITE_VALUES),
            replace(_array("<tool_call>"), syntax=_GRANITE_VALUES, read_only=True),
        ),
        respellings=(replace(_array("<|tool_call|>", call=_NAME_LAST), syntax=_GRANITE_VALUES),),
        stop_tokens=("<|end_of_text|>",),
    ),
    Dialect(
        "phi4_mini",
        _array("functools"),
        variants=(_array("<|tool_call|>", "<|/tool_call|>"),),
        stop_tokens=("<|end|>",),
        aliases=("phi4_mini_json",),
    ),
    Dialect(
        "command_r",
        Form(
            '{"tool_call_id": "$index", "tool_name": "$name", "parameters": $arguments}',
            open="<|START_ACTION|>[\n    ",
            separator=",\n    ",
            close="\n]<|END_ACTION|>",
        ),
        reasoning=Markers("<|START_THINKING|>", "<|END_THINKING|>"),
        answer=Markers("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
        other_answers=(Markers("<|START_TEXT|>", "<|END_TEXT|>"),),
        stop_tokens=("<|END_OF_TURN_TOKEN|>",),
        aliases=("cohere_command3", "cohere_command4"),
    ),
    Dialect(
        "apertus",
        _array("<|tools_prefix|>", "<|tools_suffix|>", '{"$name": $arguments}'),
        reasoning=Markers("<|inner_prefix|>", "<|inner_suffix|>"),
        stop_tokens=("<|assistant_end|>",),
    ),
)

# B. A name header, then JSON

_DEEPSEEK_V31 = Form(
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    open="<｜tool▁calls▁begin｜>",
    close="<｜tool▁calls▁end｜>",
)

_NAME_HEADERS = (
    _forgiving(
        "deepseek_v3",
        replace(
            _DEEPSEEK_V31,
            call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
            separator="\n",
        ),
        reasoning=_THINK_LINE,
        stop_tokens=_DEEPSEEK_STOPS,
    ),
    _forgiving("deepseek_v31", _DEEPSEEK_V31, reasoning=_THINK, stop_tokens=_DEEPSEEK_STOPS),
    _forgiving(
        "kimi_k2",
        Form(
            "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
            open="<|tool_calls_section_begin|>",
            close="<|tool_calls_section_end|>",
        ),
        reasoning=_THINK,
        stop_tokens=_IM_END,
    ),
    Dialect(
        "mistral_v11",
        Form("[TOOL_CALLS]$name[ARGS]$arguments"),
        variants=(
            Form("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments"),
            Form("[TOOL_CALLS]$name$arguments", read_only=True),
        ),
        reasoning=Markers("[THINK]", "[/THINK]"),
        stop_tokens=("</s>",),
    ),
)

# C. A tag for each argument

_INVOKE = Form('<invoke name="$name">\n$arguments</invoke>\n', Tagged('<parameter name="$key">$value</parameter>\n'))
_M3 = "]<]minimax[>["


def _dsml(name: str, block: str, prefix: str = "｜DSML｜") -> Dialect:
    tag = f'<{prefix}parameter name="$key" string="{{}}">$value</{prefix}parameter>\n'
    form = Form(
        f'<{prefix}invoke name="$name">\n$arguments</{prefix}invoke>\n',
        Tagged(tag.format("false"), string_tag=tag.format("true"), empty="\n"),
        open=f"\n\n<{prefix}{block}>\n",
        close=f"</{prefix}{block}>",
    )
    return _forgiving(name, form, reasoning=_THINK, stop_tokens=_DEEPSEEK_STOPS)


_QWEN_TAG = "<parameter=$key>\n$value\n</parameter>\n"
_QWEN_CODER = Form(
    "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
    Tagged(_QWEN_TAG, scalars=Literals(words=(PYTHON_WORDS, JSON_WORDS))),
    separator="\n",
)
_PYTHON_REPR = replace(PYTHON, like_repr=True)

_TAGGED = (
    _forgiving(
        "qwen3_coder",
        _QWEN_CODER,
        respellings=(replace(_QWEN_CODER, close="\n"), replace(_QWEN_CODER, syntax=Tagged(_QWEN_TAG, _PYTHON_REPR))),
        reasoning=_THINK_PARAGRAPH,
        stop_tokens=_IM_END,
        aliases=("qwen3_xml", "qwen4", "granite_toolcall_parser", "step3p5", "step5"),
    ),
    _forgiving(
        "seed_oss",
        Form(
            "<seed:tool_call>\n<function=$name>\n$arguments</function>\n</seed:tool_call>",
            Tagged("<parameter=$key>$value</parameter>\n", _PYTHON_REPR),
            separator="\n",
        ),
        reasoning=Markers("<seed:think>", "</seed:think>", after="\n"),
        stop_tokens=("<seed:eos>",),
    ),
    _forgiving(
        "minimax_m2",
        replace(_INVOKE, open="\n<minimax:tool_call>\n", close="</minimax:tool_call>"),
        reasoning=_THINK_PARAGRAPH,
        stop_tokens=("[e~[",),
    ),
    _forgiving(
        "minimax_invoke",
        replace(_INVOKE, open="<tool_call>\n", close="</tool_call>"),
        reasoning=_THINK_LINE,
        stop_tokens=("[e~[",),
    ),
    _dsml("deepseek_v32", "function_calls"),
    _dsml("deepseek_v4", "tool_calls"),
    _dsml("deepseek_v41", "calls", "｜DSML｜ "),
    Dialect(
        "minimax_m3",
        Form(
            f'{_M3}<invoke name="$name">$arguments{_M3}</invoke>\n',
            Nested(f"{_M3}<$key>", f"{_M3}</$key>"),
            open=f"{_M3}<tool_call>\n",
            close=f"{_M3}</tool_call>",
        ),
        reasoning=Markers("<mm:think>", "</mm:think>"),
        stop_tokens=("[e~[",),
    ),
    Dialect(
        "glm45",
        Form(
            "\n<tool_call>$name\n$arguments</tool_call>",
            Tagged("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n"),
        ),
        respellings=(
            Form(
                "<tool_call>$name\n$arguments\n</tool_call>",
                Tagged("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>"),
                separator="\n",
            ),
        ),
        reasoning=replace(_THINK, before="\n"),
        stop_tokens=_GLM_STOPS,
        aliases=("ling3", "poolside_v1"),
    ),
    Dialect(
        "glm47",
        Form("<tool_call>$name$arguments</tool_call>", Tagged("<arg_key>$key</arg_key><arg_value>$value</arg_value>")),
        reasoning=_THINK,
        stop_tokens=_GLM_STOPS,
    ),
)

# D. Call literals

_PYTHONIC = Form("$name($arguments)", Keywords(), open="[", separator=", ", close="]")
_LFM2_QUOTES = tuple(replace(quote, multiline=True) for quote in reversed(PYTHON.quotes))


def _gemma_values(mark: str) -> Literals:
    words = (JSON_WORDS, ("true", "false", "None"))
    return Literals((Quote(mark, escapes=None),), words, comma=",", colon=":", bare_keys=True)


_CALL_LITERALS = (
    Dialect(
        "llama4_pythonic",
        replace(_PYTHONIC, unmarked=True),
        variants=(replace(_PYTHONIC, open="<|python_start|>[", close="]<|python_end|>"),),
        stop_tokens=("<|eot|>", "<|eom|>"),
        aliases=("pythonic",),
    ),
    Dialect(
        "lfm2",
        replace(
            _PYTHONIC,
            syntax=Keywords(replace(PYTHON, quotes=_LFM2_QUOTES), containers=JSON),
            open="<|tool_call_start|>[",
            close="]<|tool_call_end|>",
        ),
        reasoning=_THINK,
        stop_tokens=_IM_END,
    ),
    Dialect(
        "llama3_builtin",
        Form(
            "$name.call($arguments)",
            Keywords(Literals((Quote('"', escapes=None),)), only_strings=True),
            open="<|python_tag|>",
            builtin=True,
        ),
        variants=_LLAMA3_FORMS,
        bare_code=BareCode("<|python_tag|>", tool="code_interpreter", key="code"),
        stop_tokens=_LLAMA3_STOPS,
        max_calls=1,
    ),
    Dialect(
        "gemma4",
        Form("<|tool_call>call:$name$arguments<tool_call|>", _gemma_values('<|"|>')),
        reasoning=Markers("<|channel>thought", "<channel|>", repeats=True),
        stop_tokens=("<|tool_response>", "<turn|>"),
    ),
    Dialect(
        "functiongemma",
        Form("<start_function_call>call:$name$arguments<end_function_call>", _gemma_values("<escape>")),
        stop_tokens=("<start_function_response>", "<end_of_turn>"),
    ),
    Dialect(
        "olmo3",
        Form(
            "$name($arguments)",
            Keywords(Literals((Quote(), Quote("'", "python")), (JSON_WORDS, PYTHON_WORDS))),
            open="<function_calls>",
            separator="\n",
            close="</function_calls>",
        ),
        reasoning=_THINK,
        stop_tokens=_IM_END,
    ),
)

# E. Channel headers

_NEXT_MESSAGE = "<|start|>assistant"
_CHANNEL = "<|channel|>${commentary,analysis}"
_BODY = "${ json, <|constrain|>json,<|constrain|>json, <|constrain|> json,}<|message|>$arguments"

_INKLING_TEXT = Markers("<|content_text|>", "<|end_message|>")


def _k3(channel: str) -> Markers:
    return Markers(f"<|open|>{channel}<|sep|>", f"<|close|>{channel}<|sep|>")


_CHANNELS = (
    Dialect(
        "gpt_oss",
        Form(f" to=functions.$name{_CHANNEL}{_BODY}", unmarked=True),
        variants=(Form(f"{_CHANNEL} to=functions.$name{_BODY}", unmarked=True),),
        reasoning=Markers("<|channel|>analysis<|message|>", "<|end|>", after=_NEXT_MESSAGE),
        answer=Markers("<|channel|>final<|message|>"),
        other_answers=(Markers("<|channel|>final <|constrain|>json<|message|>"),),
        preamble=Markers("<|channel|>commentary<|message|>", "<|end|>", after=_NEXT_MESSAGE),
        stop_tokens=("<|call|>", "<|return|>"),
        max_calls=1,
        aliases=("openai",),
    ),
    Dialect(
        "muse",
        Form(
            ' to=$name<|message|><atem:function_calls>\n<atem:invoke name="$name">\n'
            "$arguments</atem:invoke>\n</atem:function_calls>",
            Tagged('<atem:parameter name="$key">$value</atem:parameter>\n'),
            separator="<|eom|>" + _NEXT_MESSAGE,
            unmarked=True,
        ),
        reasoning=Markers("to=self<|message|>", "<|eom|>", before=" ", after=_NEXT_MESSAGE),
        answer=Markers(" to=user<|message|>"),
        preamble=Markers(" to=commentary<|message|>", "<|eom|>", after=_NEXT_MESSAGE),
        stop_tokens=("<|eot|>",),
        aliases=("muse_glimmer", "musespark"),
    ),
    Dialect(
        "inkling",
        Form(
            '$name<|content_invoke_tool_json|>{"name":"$name","args":$arguments}<|end_message|>',
            Literals(comma=",", colon=":"),
            separator="<|message_model|>",
            unmarked=True,
        ),
        reasoning=Markers("<|content_thinking|>", "<|end_message|>", after="<|message_model|>"),
        answer=_INKLING_TEXT,
        preamble=replace(_INKLING_TEXT, after="<|message_model|>"),
        stop_tokens=("<|content_model_end_sampling|>",),
    ),
    Dialect(
        "kimi_k3",
        Form(
            '<|open|>call tool="$name" index="$number"<|sep|>$arguments<|close|>call<|sep|>',
            Tagged(
                '<|open|>argument key="$key" type="$type"<|sep|>$value<|close|>argument<|sep|>',
                type_names=("string", "number", "number", "boolean", "null", "array", "object"),
            ),
            open=_k3("tools").open,
            close=_k3("tools").close,
            unmarked=True,
        ),
        reasoning=_k3("think"),
        answer=_k3("response"),
        preamble=_k3("response"),
        ending=_k3("message").close,
        stop_tokens=("<|end_of_msg|>",),
    ),
)

DIALECTS = _JSON_IN_TAGS + _NAME_HEADERS + _TAGGED + _CALL_LITERALS + _CHANNELS

# The markers of calls that go with a way of listing tools, in templates that show no call.
IMPLIED_MARKERS = {
    "List of tools: ": ("<|tool_call_start|>", "<|tool_call_end|>"),
    "<|/tool|>": ("<|tool_call|>", "<|/tool_call|>"),
}
