"""The turns of DeepSeek V3.2 and V4, whose checkpoints hold no chat template."""

from collections.abc import Collection

from cgen_grammars.dialects import Dialect

# V3.2 keeps results in the assistant's turn, and V4 in the user's. V4 thinks unless told not to, and with tools it
# keeps all past reasoning.
_TEMPLATE = """
{%- set thinks = enable_thinking | default(is_v4) %}
{%- set block = "tool_calls" if is_v4 else "function_calls" %}
{%- set state = namespace(question=-1, has_calls=false) %}
{%- for message in messages %}
    {%- if message.role == "user" %}{% set state.question = loop.index0 %}{% endif %}
    {%- if message.tool_calls %}{% set state.has_calls = true %}{% endif %}
{%- endfor %}
{%- macro header(previous, is_open) %}
    {{- "\\n\\n" if previous == "tool" and not is_v4 else "<｜Assistant｜>" }}{{ "<think>" if is_open else "</think>" }}
{%- endmacro %}
{{- "<｜begin▁of▁sentence｜>" }}
{%- for message in messages %}
    {%- set previous = "" if loop.first else loop.previtem.role %}
    {%- if message.role == "system" %}
        {{- message.content }}
    {%- elif message.role == "assistant" %}
        {%- set is_open = thinks and (loop.index0 > state.question or (is_v4 and state.has_calls)) %}
        {{- header(previous, is_open) }}
        {%- if is_open %}{{ message.reasoning_content }}</think>{% endif %}
        {{- message.content }}
        {%- if message.tool_calls %}
            {{- "\\n\\n<｜DSML｜" ~ block ~ ">\\n" }}
            {%- for call in message.tool_calls %}
                {{- '<｜DSML｜invoke name="' ~ call.function.name ~ '">\\n' }}
                {%- for key, value in call.function.arguments.items() %}
                    {{- '<｜DSML｜parameter name="' ~ key ~ '" string="' ~ (value is string) | tojson ~ '">' }}
                    {{- value if value is string else value | tojson }}
                    {{- "</｜DSML｜parameter>\\n" }}
                {%- else %}
                    {{- "\\n" }}
                {%- endfor %}
                {{- "</｜DSML｜invoke>\\n" }}
            {%- endfor %}
            {{- "</｜DSML｜" ~ block ~ ">" }}
        {%- endif %}
        {{- "<｜end▁of▁sentence｜>" }}
    {%- elif is_v4 or message.role == "user" %}
        {{- "\\n\\n" if is_v4 and previous in ("user", "tool") else "<｜User｜>" }}
        {{- message.content if message.role == "user" else "<tool_result>" ~ message.content ~ "</tool_result>" }}
    {%- else %}
        {{- "" if previous == "tool" else "\\n\\n<function_results>" }}
        {{- "\\n<result>" ~ message.content ~ "</result>" }}
        {{- "\\n</function_results>" if loop.last or loop.nextitem.role != "tool" else "" }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ header(messages[-1].role, thinks) }}{% endif %}"""


def template_for(added_tokens: Collection[str], dialect: Dialect | None) -> str | None:
    """The template for a tokenizer with DeepSeek's markup. Only V4's has a token for reminders."""
    if "｜DSML｜" not in added_tokens:
        return None
    is_named = dialect and dialect.name in ("deepseek_v32", "deepseek_v4")
    is_v4 = dialect.name == "deepseek_v4" if dialect and is_named else "<｜latest_reminder｜>" in added_tokens
    return f"{{%- set is_v4 = {is_v4} %}}{_TEMPLATE}"
