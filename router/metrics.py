"""Prometheus metrics. Gauges are read from the cluster's status when scraped, so the two always agree."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.backend import ClusterStatus, Ended, WorkerStatus
from router.core import ports
from workers.request import Rank
from workers.wire.messages import StepTimed

_SHORT_S = (0.002, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10)
_LONG_S = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80, 160)
_SIZES = tuple(2**power for power in range(12))

_WORKER_GAUGES: dict[str, tuple[str, Callable[[WorkerStatus], float]]] = {
    "baton_worker_ready": ("1 if the worker takes requests", lambda w: w.state == "ready"),
    "baton_requests_running": ("Requests that compute or hand off", lambda w: w.running),
    "baton_requests_waiting": ("Requests that wait for a seat on the worker", lambda w: w.waiting),
    "baton_requests_reserved": ("Requests in DISAGG_INIT", lambda w: w.reserved),
    "baton_requests_paused": ("Preempted requests", lambda w: w.paused),
    "baton_kv_used_tokens": ("KV cells that requests hold or have reserved", lambda w: w.kv_used),
    "baton_kv_cached_tokens": ("KV cells of evictable cache", lambda w: w.kv_cached),
    "baton_kv_total_tokens": ("KV cells in the pool", lambda w: w.kv_total),
    "baton_kv_usage_ratio": ("Used over total cells", lambda w: w.kv_used / w.kv_total if w.kv_total else 0),
}


def _class_name(rank: Rank) -> str:
    if rank.offline:
        return "offline"
    return "high" if rank.priority < 0 else "low" if rank.priority > 0 else "normal"


class _StatusCollector(Collector):
    def __init__(self, status: Callable[[], ClusterStatus]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield GaugeMetricFamily(
            "baton_requests_queued", "Requests that wait for a reservation", status.queued
        )
        yield GaugeMetricFamily("baton_overloaded", "1 in the throughput mode", int(status.overloaded))
        for name, (description, read) in _WORKER_GAUGES.items():
            gauge = GaugeMetricFamily(name, description, labels=("worker", "role"))
            for worker in status.workers:
                gauge.add_metric((worker.id, worker.role), float(read(worker)))
            yield gauge
        computed = CounterMetricFamily(
            "baton_prompt_tokens_computed",
            "Prompt tokens that went through the model",
            labels=("worker", "role"),
        )
        for worker in status.workers:
            computed.add_metric((worker.id, worker.role), worker.prompt_tokens_computed)
        yield computed


class Metrics:
    def __init__(self, status: Callable[[], ClusterStatus]) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_StatusCollector(status))

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"baton_{name}", description, labels, registry=registry)

        def histogram(name: str, description: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"baton_{name}", description, labels, registry=registry, buckets=buckets)

        self._first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token", _LONG_S
        )
        self._gap = histogram("inter_token_latency_seconds", "Gaps between a request's tokens", _SHORT_S)
        self._queue = histogram("queue_time_seconds", "From arrival to the first chunk", _LONG_S)
        self._prefill = histogram("prefill_time_seconds", "From the first chunk to the first token", _LONG_S)
        self._handoff = histogram("handoff_time_seconds", "From a sender's last token to decodable", _SHORT_S)
        self._batch = histogram("batch_size_tokens", "Tokens in a step", _SIZES, "worker", "phase")
        self._step_time = counter("step_seconds", "Time in steps", "worker")
        self._engine_time = counter("engine_seconds", "The part of that spent in llama.cpp", "worker")
        self._requests = counter("requests", "Requests that have ended", "outcome")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that got a token")
        self._cached_tokens = counter("cached_prompt_tokens", "The part of those found in a prefix cache")
        self._generated = counter("generated_tokens", "Output tokens")
        self._drafts = counter("draft_tokens", "Drafted tokens that were verified", "worker")
        self._accepted_drafts = counter(
            "accepted_draft_tokens", "The part of those that were right", "worker"
        )
        self._handoff_bytes = counter("handoff_bytes", "KV that has moved between workers")
        self._handoff_failures = counter("handoff_failures", "Hand-offs given up for a recomputation")
        self._preemptions = counter("preemptions", "Requests paused or revoked", "victim", "by")
        self._migrations = counter("migrations", "Started requests that went on elsewhere", "kind")
        self._workers_lost = counter("workers_lost", "Workers that died, froze or were cut off", "worker")

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def token(self, wait_s: float, is_first: bool) -> None:
        (self._first_token if is_first else self._gap).observe(wait_s)
        self._generated.inc()

    def step(self, worker_id: str, step: StepTimed) -> None:
        for phase, tokens in (("decode", step.decode_tokens), ("prefill", step.prompt_tokens)):
            if tokens:
                self._batch.labels(worker_id, phase).observe(tokens)
        if step.drafts:
            self._drafts.labels(worker_id).inc(step.drafts)
            self._accepted_drafts.labels(worker_id).inc(step.accepted_drafts)
        self._step_time.labels(worker_id).inc(step.step_s)
        self._engine_time.labels(worker_id).inc(step.engine_s)

    def ended(self, ended: Ended, prompt_tokens: int) -> None:
        self._requests.labels(ended.outcome).inc()
        if ended.served.prefill_worker is not None:
            self._queue.observe(ended.served.queue_ms / 1000)
            self._prefill.observe(ended.served.prefill_ms / 1000)
            self._prompt_tokens.inc(prompt_tokens)
            self._cached_tokens.inc(ended.cached_tokens)

    def observe(self, observation: ports.Observation) -> None:
        match observation:
            case ports.HandOffCompleted(size_bytes, wait_s):
                self._handoff_bytes.inc(size_bytes)
                if wait_s is not None:
                    self._handoff.observe(wait_s)
            case ports.HandOffAbandoned():
                self._handoff_failures.inc()
            case ports.RequestPreempted(victim, by):
                self._preemptions.labels(_class_name(victim), _class_name(by)).inc()
            case ports.RequestMigrated(is_failover):
                self._migrations.labels("failover" if is_failover else "live").inc()
            case ports.WorkerLost(worker_id):
                self._workers_lost.labels(worker_id).inc()
