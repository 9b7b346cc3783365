"""Collects the metrics that Prometheus reads. No name or label comes from a request."""

from collections.abc import Callable, Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenplane_engine.frontends.routes import ROUTES
from tokenplane_engine.outputs import Stats

_COUNTERS = {
    "steps": "Steps of the model",
    "computed_tokens": "Tokens that went through the model",
    "generated_tokens": "Tokens that were sampled",
    "prefix_hit_tokens": "Prompt tokens that were found in the cache",
    "preemptions": "Sequences that gave up their blocks",
    "trace_captures": "Steps that were recorded",
    "trace_replays": "Steps that were replayed",
    "trace_misses": "Steps that had no trace to replay",
    "fallbacks": "Kernels that ran on the fallback backend",
    "drafted_tokens": "Draft tokens that were verified",
    "accepted_tokens": "Draft tokens that were accepted",
    "adapter_loads": "Adapters that were read from their files",
    "adapter_evictions": "Adapters that were dropped from the device",
}
_GAUGES = {
    "running_sequences": ("running", "Sequences that run"),
    "waiting_sequences": ("waiting", "Sequences in the queue"),
    "kv_pages": ("total_blocks", "Blocks of the KV cache"),
    "kv_pages_free": ("free_blocks", "Blocks of the KV cache that no sequence holds"),
    "adapter_pages": ("total_adapter_pages", "Adapter pages on the device"),
    "adapter_pages_free": ("free_adapter_pages", "Adapter pages that no running sequence needs"),
}
_BUCKET_SECONDS = [round(step * 10.0**power, 3) for power in range(-3, 3) for step in (1, 2, 5)]


class _EngineCollector(Collector):
    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"tokenplane_{name}", text, getattr(stats, name))
        for name, (field, text) in _GAUGES.items():
            yield GaugeMetricFamily(f"tokenplane_{name}", text, getattr(stats, field))


class Metrics:
    """Holds the server's own metrics, beside those of the engine and the process."""

    def __init__(self, stats: Callable[[], Stats]) -> None:
        registry = prometheus.CollectorRegistry()
        self._registry = registry
        registry.register(_EngineCollector(stats))
        prometheus.ProcessCollector(registry=registry)

        def histogram(name: str, text: str) -> prometheus.Histogram:
            return prometheus.Histogram(f"tokenplane_{name}_seconds", text, registry=registry, buckets=_BUCKET_SECONDS)

        self._time_to_first_token = histogram("time_to_first_token", "From a request's body to its first token")
        self._time_per_token = histogram("time_per_output_token", "A request's mean time from one token to the next")
        self._duration = histogram("request_duration", "From a request's body to its last token")
        self._prompt_tokens = prometheus.Counter("tokenplane_prompt_tokens", "Of answered requests", registry=registry)
        self._requests = prometheus.Counter(
            "tokenplane_requests", "Requests that have ended", ("route", "status"), registry=registry
        )
        self.in_flight = prometheus.Gauge("tokenplane_requests_in_flight", "Taken on, and not done", registry=registry)

    def count(self, path: str, status: int) -> None:
        """Count a request that has ended."""
        self._requests.labels(path if path in ROUTES else "other", status).inc()

    def observe(self, first: float, last: float, prompt_tokens: int, tokens_per_choice: float) -> None:
        """Record an answered request. `first` and `last` are the seconds until its first and last token."""
        self._time_to_first_token.observe(first)
        self._duration.observe(last)
        self._prompt_tokens.inc(prompt_tokens)
        if tokens_per_choice > 1:
            self._time_per_token.observe((last - first) / (tokens_per_choice - 1))

    def render(self) -> bytes:
        """Return every metric in Prometheus's text format."""
        return prometheus.generate_latest(self._registry)
