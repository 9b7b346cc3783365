"""Collects the metrics that Prometheus reads. A label holds only the server's own names, never a request's text."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenplane_engine.frontends.service import Service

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
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        all_stats = {model: llm.stats() for model, llm in self._service.engines.items()}
        kinds: list[tuple[type[CounterMetricFamily | GaugeMetricFamily], str, str, str]] = []
        kinds += [(CounterMetricFamily, name, name, text) for name, text in _COUNTERS.items()]
        kinds += [(GaugeMetricFamily, name, field, text) for name, (field, text) in _GAUGES.items()]
        for kind, name, field, text in kinds:
            family = kind(f"tokenplane_{name}", text, labels=["model"])
            for model, stats in all_stats.items():
                family.add_metric([model], getattr(stats, field))
            yield family


class Metrics:
    """Holds the server's own metrics, beside those of the engines and the process."""

    def __init__(self, service: Service) -> None:
        registry = prometheus.CollectorRegistry()
        self._registry = registry
        registry.register(_EngineCollector(service))
        prometheus.ProcessCollector(registry=registry)

        def histogram(name: str, text: str) -> prometheus.Histogram:
            name = f"tokenplane_{name}_seconds"
            return prometheus.Histogram(name, text, ["model"], registry=registry, buckets=_BUCKET_SECONDS)

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"tokenplane_{name}", text, [*labels, "model"], registry=registry)

        self._time_to_first_token = histogram("time_to_first_token", "From a request's body to its first token")
        self._time_per_token = histogram("time_per_output_token", "A request's mean time from one token to the next")
        self._duration = histogram("request_duration", "From a request's body to its last token")
        self._prompt_tokens = counter("prompt_tokens", "Of answered requests")
        self._requests = counter("requests", "Requests that have ended", "route", "status")
        self.in_flight = prometheus.Gauge("tokenplane_requests_in_flight", "Taken on, and not done", registry=registry)
        for metric in (self._time_to_first_token, self._time_per_token, self._duration, self._prompt_tokens):
            for model in service.names:  # A series that starts at zero has a rate from its first request on.
                metric.labels(model)

    def count(self, route: str, status: int, model: str | None) -> None:
        """Count a request that has ended. `model` is a served name, or None if the request got no further."""
        self._requests.labels(route, status, model or "").inc()

    def observe_answer(self, model: str, seconds: float, prompt_tokens: int) -> None:
        """Record a request that an engine has answered."""
        self._duration.labels(model).observe(seconds)
        self._prompt_tokens.labels(model).inc(prompt_tokens)

    def observe_tokens(self, model: str, first: float, last: float, tokens_per_choice: float) -> None:
        """Record a request's generation. `first` and `last` are the seconds until its first and last token."""
        self._time_to_first_token.labels(model).observe(first)
        if tokens_per_choice > 1:
            self._time_per_token.labels(model).observe((last - first) / (tokens_per_choice - 1))

    def render(self) -> bytes:
        """Return every metric in Prometheus's text format."""
        return prometheus.generate_latest(self._registry)
