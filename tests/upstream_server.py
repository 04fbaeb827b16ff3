"""A small server with vLLM's or SGLang's completions route. It masks with llguidance, set up as they set it up.

Its model is a function from the text so far to the text that it means to add. Where the mask forbids that, and once
the function gives None, it picks at random.
"""

import asyncio
import json
import random

import llguidance
import llguidance.hf
import numpy as np
from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, StreamingResponse

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENER = "<|im_start|>assistant\n"


def says(*texts):
    """A model that means the first of `texts` that what stands can go on to, and the last when it is made to draw."""

    def model(written, body):
        meant = texts[::-1] if body["temperature"] else texts
        return next((text[len(written) :] for text in meant if text.startswith(written)), None)

    return model


class UpstreamServer:
    def __init__(self, tokenizer):
        self.tokenizer, self.stock = tokenizer, llguidance.hf.from_tokenizer(tokenizer)
        self.app = FastAPI()
        self.app.get("/v1/models")(self.models)
        self.app.get("/server_info")(lambda: {"max_req_input_len": 2042, "enable_deterministic_inference": False})
        self.app.post("/detokenize")(self.detokenize)
        self.app.post("/v1/completions")(self.complete)
        self.reset()

    def reset(self):
        self.kind, self.key, self.model = "vllm", None, says("Hello.")
        self.applies_grammars, self.token_shift, self.encode = True, 0, self.stock.tokenize_str
        self.faults = []  # one for each of the next requests: a status, or what happens after how many tokens
        self.bodies, self.open, self.holds_until = [], set(), 0

    def refusal(self, status, message):
        problem = {"message": message, "type": "Error", "param": None, "code": status}
        return JSONResponse({"error": problem} if self.kind == "vllm" else problem | {"object": "error"}, status)

    async def models(self, request: Request):
        if self.key and (given := request.headers.get("authorization")) != f"Bearer {self.key}":
            return JSONResponse({"error": f"Unauthorized: {given}"}, 401)
        return {"data": [{"id": "served", "owned_by": self.kind, "root": MODEL, "parent": None, "max_model_len": 2048}]}

    async def detokenize(self, request: Request):
        body = await request.json()
        skips = self.kind == "sglang" and body.get("skip_special_tokens", True)
        text = self.tokenizer.decode([token + self.token_shift for token in body["tokens"]], skip_special_tokens=skips)
        return {"prompt" if self.kind == "vllm" else "text": text}

    async def complete(self, request: Request):
        self.bodies.append(body := await request.json())
        fault = self.faults.pop(0) if self.faults else (None, None)
        if isinstance(fault, int):
            return self.refusal(fault, f"no, {request.headers.get('authorization')}")
        if body["model"] != "served" or not 0 < body["max_tokens"] <= 2048 - len(body["prompt"]):
            return self.refusal(400, "model or max_tokens")
        if body["temperature"] > 2 or body.get("top_k") == 0 or body.get("top_p") == 0:
            return self.refusal(400, "temperature, top_k or top_p is out of range")
        grammar = body.get("structured_outputs", {}).get("grammar") if self.kind == "vllm" else body.get("ebnf")
        matcher = None
        if grammar and self.applies_grammars:
            matcher = llguidance.LLMatcher(self.stock, llguidance.grammar_from("grammar", grammar), log_level=0)
            if matcher.is_error():
                return self.refusal(400, matcher.get_error())
        return StreamingResponse(self.stream(body, matcher, *fault), media_type="text/event-stream")

    async def stream(self, body, matcher, fault, fault_at):
        self.open.add(name := object())
        try:
            while len(self.bodies) < self.holds_until:
                await asyncio.sleep(0.005)
            tokens, rng = list(body["prompt"]), random.Random(str(body))
            for count in range(body["max_tokens"]):
                if count == fault_at and fault == "drop":
                    raise ConnectionAbortedError
                if count == fault_at and fault != "early end":
                    await asyncio.sleep(600 * (fault == "hang"))
                    yield (
                        event({"error": {"message": "out of memory", "code": 500}})
                        if fault == "error"
                        else "data: [\n\n"
                    )
                    return
                token = self.stock.eos_token if count == fault_at else self.pick(tokens, body, matcher, rng)
                tokens.append(token)
                is_last = count + 1 == body["max_tokens"]
                reason = "stop" if token in body["stop_token_ids"] else "length" if is_last else None
                choice = {"index": 0, "text": "", "finish_reason": reason, "token_ids": [token], "logprobs": None}
                if "logprobs" in body:
                    top = {f"token_id:{token}": -0.25, "token_id:7": -9999.0, "token_id:99": -2.0}
                    choice["logprobs"] = {"token_logprobs": [-0.25], "top_logprobs": [top]}
                yield event({"choices": [choice]})
                if reason:
                    break
                await asyncio.sleep(0)
            yield event({"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 16}}}) + "data: [DONE]\n\n"
        finally:
            self.open.discard(name)

    def pick(self, tokens, body, matcher, rng):
        written = self.tokenizer.decode(tokens[-300:]).rpartition(OPENER)[2]
        rest = self.model(written, body)
        token = None if rest is None else self.encode(rest)[0] if rest else self.stock.eos_token
        if not matcher:
            return rng.randrange(20, 1000) if token is None else token
        is_allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
        if token is None or not is_allowed[token]:
            token = int(rng.choice(np.flatnonzero(is_allowed)[:100]))  # single characters, so that values soon end
        matcher.consume_token(token)
        return token


def event(data):
    return f"data: {json.dumps(data)}\n\n"
