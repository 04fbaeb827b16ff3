"""Every word that cgen itself puts in a prompt. Each one costs prompt time, so they are few."""

FORMAT_PROMPT = "Keep strictly to this format, with arguments of the right types.{empty}\n{example}"
# Follows the user's system message. {tools} is a JSON array, {example} a call as the dialect writes it.
# Small models are touchy about these words: after a change, run `bench.calls` with `irrelevance`.
TOOL_PROMPT = (
    """\
Given a question and some functions, make the calls that answer it. {rule}

You have these tools:
<tools>{tools}</tools>

"""
    + FORMAT_PROMPT
)
EMPTY_BLOCK = " With no call to make, the list is empty: '[]'."  # {empty}, where the dialect and tool_choice allow that
EXAMPLE_CALL = {"name": "function_name", "arguments": {"argument_name": "value"}}
RULES = {  # by tool_choice
    "auto": "When none of the functions can be used, point that out and refuse. "
    "Do the same when the question lacks required parameters.",
    "required": "Reply with function calls only.",
}

# Where the template has no turn for results, a run of them becomes one user message.
RESULT = "Result of {name}: {content}"  # a small model echoes results that stand in tags
RESULT_SEPARATOR = "\n"
RESULTS_MESSAGE = "{results}\n\nIf that is enough, now answer me in full sentences."

NO_RESULT = "(no result)"  # keeps the place of a call whose result is missing
NO_MEDIA = "(not shown: {kind})"  # for an image or a file in a tool's result
FAILED_RESULT = "Error: {content}"  # for a result that the client flags as one

SPEAKER = "{name}: {content}"  # where the template shows no names

ANSWER_PROMPT = "Write your answer as JSON that follows this schema:\n{schema}"
ANY_OBJECT_PROMPT = "Write your answer as a JSON object."  # shown the schema of any object, models copy it

# The assistant's turn between a result and a user message, for templates that insist on one.
ACKNOWLEDGEMENT = "OK."

UNNAMED_TOOL = "a tool"  # in RESULT, where the call was trimmed from the history
NO_QUESTION = "Continue."  # the user's message, for templates that insist on one
