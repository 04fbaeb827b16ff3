"""Sort a request's fields into the protocol's, the engine's, the harmless and the refused."""

import functools
import logging
import re
from typing import Any, ClassVar, Self

import pydantic
import regex
from pydantic import BaseModel, ConfigDict

from cgen.core.request import Request, first_problem
from cgen_grammars import RequestError

log = logging.getLogger(__name__)
MAX_UNKNOWN = 64  # fields in one request
_MAX_NAME_LENGTH = 64
# Bookkeeping and hints, of any protocol: the reply is as good without them.
_IGNORED = """
    access_programs background_options betas billing_policy cache_control client_metadata compaction context_management
    diagnostics fallback_credit_token fallbacks image include inference_geo max_tool_calls metadata models prediction
    prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier server_timeout_minutes service_tier
    speed storage_routing store stream_options truncation user user_profile_id verbosity workspace_id
"""
IGNORED = frozenset(_IGNORED.split())
# What to do instead, and the fields, of any server, that ask for what would not be applied.
_ADVICE = {
    "use a JSON Schema for the answer, or a custom tool with a grammar": """
        ebnf format grammar guided_choice guided_grammar guided_json guided_regex json_schema regex structural_tag
        structured_outputs""",
    "use logit_bias": "allowed_token_ids bad_words ignore_eos min_tokens",
    "use stop": "stop_sequences stop_token_ids",
    "use max_tokens": "max_new_tokens max_output_tokens n_predict",
    "use repetition_penalty": "repeat_penalty",
    "use tools and tool_choice": "function_call functions mcp_servers web_search_options",
    "replies are text only": "audio modalities",
    "send it among the messages": "conversation documents instructions previous_response_id prompt system thread",
    "the server sets it from the API key; use cache_salt": "cache_scope",
    "start the server with --chat-template": "chat_template",
    "start the server with --upstream": "upstream upstream_key",
    "give each option as a field of its own": "options",
    "leave it out": "background best_of container moderation n top_a truncate_prompt_tokens use_beam_search",
}
UNSUPPORTED = {name: advice for advice, names in _ADVICE.items() for name in names.split()}
_USUAL_VALUES = {"modalities": ["text"], "best_of": 1, "n": 1, "n_predict": -1, "repeat_penalty": 1}
NO_LOGPROBS = dict.fromkeys(("logprobs", "top_logprobs"), "use /v1/chat/completions")


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class Fields(Strict):
    """The fields that a protocol reads itself. Every option of the engine is taken too, under its own name."""

    unsupported: ClassVar[dict[str, str]] = UNSUPPORTED

    model: str = "default"
    stream: bool = False
    options: dict[str, Any]

    @classmethod
    def parse(cls, body: dict[str, Any], cache_scope: str | None) -> Self:
        own, options, unknown = {}, {"cache_scope": cache_scope}, []
        for name, value in body.items():
            if value is None:
                continue
            if name in cls.model_fields and name != "options":
                own[name] = value
            elif name in cls.unsupported:
                if (value or value == {}) and value != _USUAL_VALUES.get(name):
                    raise RequestError(f"{name}: is not supported; {cls.unsupported[name]}")
            elif name in Request.model_fields:
                options[name] = value
            elif name not in IGNORED:
                unknown.append(name[:_MAX_NAME_LENGTH])
        if len(unknown) > MAX_UNKNOWN:
            raise RequestError(f"the body has more than the limit of {MAX_UNKNOWN} unknown fields")
        for name in unknown:
            if meant := _near_miss(cls, name):
                raise RequestError(f"{name}: unknown field; did you mean {meant}?")
            pass_over("the unknown field", name)
        try:
            return cls(**own, options=options)
        except pydantic.ValidationError as error:
            raise RequestError(first_problem(error)) from None

    def with_options(self, **translated: Any) -> dict[str, Any]:
        return translated | self.options


@functools.lru_cache(1024)
def pass_over(what: str, name: str) -> None:
    """The cache is what logs each name only once."""
    log.warning("Passing over %s %a", what, name)


@functools.lru_cache(1024)
def _near_miss(fields: type[Fields], name: str) -> str | None:
    """The known field that differs only in case and punctuation, or in a letter, or in two of a long name."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    honoured = [*fields.model_fields, *Request.model_fields]
    for known in (*honoured, *fields.unsupported):
        num_slips = 0 if len(known) < 4 or known not in honoured else 1 if len(known) < 10 else 2
        if regex.fullmatch(f"(?:{letters(known)}){{e<={num_slips}}}", letters(name)):
            return known
    return None


def is_hosted(tool: dict[str, Any]) -> bool:
    """Whether to pass over a tool that its maker's servers would run. Agents offer these without being asked to."""
    kind = tool.get("type")
    if not isinstance(kind, str) or not kind.startswith(("web_search", "web_fetch", "tool_search", "image_generation")):
        return False
    pass_over("the hosted tool", kind[:_MAX_NAME_LENGTH])
    return True
