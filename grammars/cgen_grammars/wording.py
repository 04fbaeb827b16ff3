"""Every word that cgen itself puts in a prompt. Each one costs prompt time, so they are few."""

# Follows the user's system message. {tools} is a JSON array, {example} a call as the dialect writes it.
# Small models are touchy about these words: after a change, run `bench.calls` with `irrelevance`.
TOOL_PROMPT = """\
Given a question and some functions, make the calls that answer it. {rule}

You have these tools:
<tools>{tools}</tools>

Keep strictly to this format, with arguments of the right types:
{example}"""
EXAMPLE_CALL = {"name": "function_name", "arguments": {"argument_name": "value"}}
RULES = {  # by tool_choice
    "auto": "When none of them can be used, or a required parameter is lacking, point that out and refuse.",
    "required": "Reply with function calls only.",
}

# Where the template has no turn for results, a run of them becomes one user message.
RESULT = "Result of {name}: {content}"  # a small model echoes results that stand in tags
RESULT_SEPARATOR = "\n"
RESULTS_MESSAGE = "{results}\n\nIf that is enough, now answer me in full sentences."

ANSWER_PROMPT = "Write your answer as JSON that follows this schema:\n{schema}"

# The assistant's turn between a result and a user message, for templates that insist on one.
ACKNOWLEDGEMENT = "OK."
