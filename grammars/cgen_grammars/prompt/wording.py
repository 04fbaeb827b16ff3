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
# After a change, run `bench.calls --tuning`: without the last words, SmolLM2 ignores half of the results.
RESULTS_MESSAGE = "{results}\n\nIf that is enough, answer me in full sentences, using this result."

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

# For asking again. After a change, run `bench.calls --tuning`.
BROKEN_RULE = "Error: not run. {fault}"  # as the call's result
DOUBT = (
    "Before you call {name} with {arguments}: does each value follow from what I said, or did you guess one? "
    "Answer with one word: Follows or Guessed."
)
VOUCHING = "Follows"
STOCK_REFUSALS = ("The query cannot be answered", "[]")  # SmolLM2 is trained to say so to all that needs no tool
# A rule and some turns, since a small model follows examples and little else.
_SMALL_TALK = ("Hello! What is the largest ocean?", "Hello! It is the Pacific."), ("great, thanks", "You're welcome!")
ASKING: tuple[str, tuple[tuple[str, str], ...]] = (
    "Reply to small talk and general questions. If the user wants something done or looked up, ask for the details.",
    (
        ("where did my flight land", "Could you tell me the flight number?"),
        _SMALL_TALK[0],
        ("Put Sam down for Sunday, please.", "Could you tell me for what, and at what time?"),
        _SMALL_TALK[1],
    ),
)
ASKING_FOR = "Could you tell me the {keys}?"
DECLINING: tuple[str, tuple[tuple[str, str], ...]] = (
    "Reply to small talk and general questions. You cannot do or look up anything.",
    (
        ("Water my plants at 7.", "Sorry, I can't do that here."),
        _SMALL_TALK[0],
        ("where did my flight land", "Sorry, I can't look that up from this. Could you tell me more?"),
        _SMALL_TALK[1],
    ),
)
