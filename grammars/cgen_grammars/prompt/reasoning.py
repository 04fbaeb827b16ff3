"""Whether a model may reason before its reply, read from its template and from the prompt."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from cgen_grammars.errors import RequestError
from cgen_grammars.prompt.chat_template import ChatTemplate
from cgen_grammars.prompt.detect import Detection
from cgen_grammars.turn import ReasoningState


def reasoning_variables(effort: str | None, variables: dict[str, Any]) -> dict[str, Any]:
    """`variables` with the request's wish under each name that templates read it by."""
    switch = variables.get("enable_thinking", variables.get("thinking"))
    if not isinstance(switch, bool | None):
        raise RequestError("chat_template_kwargs.enable_thinking: must be true or false")
    effort = effort or variables.get("reasoning_effort")
    if effort == "none":
        # Not passed on: most templates that read an effort know no such level.
        variables = {key: value for key, value in variables.items() if key != "reasoning_effort"}
        switch = False
    elif effort is not None:
        variables = variables | {"reasoning_effort": effort}
        switch = switch is not False
    return variables if switch is None else variables | {"enable_thinking": switch, "thinking": switch}


class ModelReasoning:
    """The markers that one model reasons between. They belong to the model, whichever dialect its calls are in."""

    def __init__(self, template: ChatTemplate, detection: Detection, added_tokens: Collection[str]) -> None:
        dialect, self.markers = detection.dialect, detection.reasoning
        if own := dialect.reasoning:
            is_hinted = own.close.strip() in template.source or own.open.strip() in added_tokens
            if own.open.strip() in template.source or (own.open == self.markers.open if self.markers else is_hinted):
                self.markers = own
        self._question_end = template.after_question().strip()  # for some models, reasoning ends as any message does
        self.dialect = dialect if self.markers in (None, own) else replace(dialect, reasoning=self.markers)

    def settle(self, prompt: str, *, switched_off: bool) -> tuple[str, ReasoningState]:
        """The state that `prompt` leaves the model in, and the prompt with a block closed that must not be open."""
        if self.markers is None:
            return prompt, "off"
        if (answer := self.dialect.answer) and not answer.optional and prompt.endswith(answer.open):
            return prompt.removesuffix(answer.open), "off"  # the grammar begins with that marker
        ending = prompt.rstrip()
        if ending.endswith(self.markers.open.strip()):
            if not switched_off:
                return prompt, "open"
            padding = prompt[len(ending) :]  # an empty block has the same whitespace at both ends
            return prompt + padding + self.markers.close + self.markers.after, "off"
        is_closed = ending.endswith(self.markers.close.strip()) and self.markers.close != self._question_end
        return prompt, "off" if switched_off or is_closed else "optional"
