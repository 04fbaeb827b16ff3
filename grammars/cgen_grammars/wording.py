"""Every word that cgen itself puts in a prompt. Each one costs prompt time, so they are few."""

# Follows the user's system message. {tools} is a JSON array, {example} a call as the dialect writes it.
TOOL_PROMPT = """\
You can call these functions:
<tools>{tools}</tools>

Write function calls in exactly this format:
{example}
{rule}"""
EXAMPLE_CALL = {"name": "function_name", "arguments": {"argument_name": "value"}}
RULES = {  # by tool_choice
    "auto": "Call a function when one fits the request. If none does, or you have the results, answer in plain text.",
    "required": "Reply with function calls only.",
}

# Where the template has no turn for results, a run of them becomes one user message.
RESULT = "<tool_response>\n{content}\n</tool_response>"  # {name} is the tool's
RESULT_SEPARATOR = "\n"
RESULTS_MESSAGE = "{results}"

ANSWER_PROMPT = "Write your answer as JSON that follows this schema:\n{schema}"

# The assistant's turn between a result and a user message, for templates that insist on one.
ACKNOWLEDGEMENT = "OK."
