"""Prometheus metrics. No label holds text from a request."""

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import generate_latest
from starlette.responses import Response

from cgen.core.reply import Reply
from cgen.server.backend import Backend

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
_GAUGES = {  # by field of the engine's load
    "num_running": ("cgen_requests_running", "Requests in the batch"),
    "num_waiting": ("cgen_requests_waiting", "Requests in the queue"),
    "num_blocks": ("cgen_kv_blocks", "Blocks in the KV cache"),
    "num_used_blocks": ("cgen_kv_blocks_used", "Blocks that requests hold"),
    "num_cached_blocks": ("cgen_kv_blocks_cached", "Unused blocks kept as the prefix cache"),
}


class Metrics:
    def __init__(self, engine: Backend) -> None:
        self._engine = engine
        self._registry = registry = CollectorRegistry()  # our own, so that two apps can share a process
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"cgen_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"cgen_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self._requests = counter(
            "requests", "Requests of all protocols by outcome; 499 is a client that left", "status"
        )
        self._latency = histogram("request", "Time to the end of a successful response")
        self._first_token = histogram("first_token", "Time to a reply's first token, queueing included")
        self._replies = counter("replies", "Finished replies", "finish_reason")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished replies")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens that came from the prefix cache")
        self._written_tokens = counter("completion_tokens", "Tokens written: forced, drafted or sampled", "origin")
        self._calls = counter("tool_calls", "Tool calls returned")
        self._resamples = counter("resamples", "Calls written again after failing a check")
        gauges = _GAUGES if engine.load else {}
        self._gauges = {field: Gauge(name, meaning, registry=registry) for field, (name, meaning) in gauges.items()}

    def count_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        if status == 200:
            self._latency.observe(seconds)

    def count_reply(self, reply: Reply) -> None:
        self._replies.labels(reply.finish_reason).inc()
        self._first_token.observe(reply.stats.first_token_seconds)
        self._prompt_tokens.inc(reply.usage.prompt_tokens)
        self._cached_tokens.inc(reply.usage.cached_tokens)
        self._calls.inc(len(reply.tool_calls))
        self._resamples.inc(reply.stats.resamples)
        for origin in ("forced", "drafted", "sampled"):
            self._written_tokens.labels(origin).inc(getattr(reply.stats, origin))

    def response(self) -> Response:
        load = self._engine.load
        for field, gauge in self._gauges.items():
            gauge.set(getattr(load, field))
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
