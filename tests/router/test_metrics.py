from prometheus_client.parser import text_string_to_metric_families

from router.backend import ClusterStatus, Ended, Outcome, Served, WorkerStatus
from router.core import ports
from router.metrics import Metrics
from workers.request import Rank
from workers.wire.messages import StepTimed


def scrape(metrics):
    return {
        (sample.name, *(sample.labels[name] for name in sorted(sample.labels))): sample.value
        for family in text_string_to_metric_families(metrics.render().decode())
        for sample in family.samples
    }


def idle_metrics():
    return Metrics(lambda: ClusterStatus(0, False, []))


def test_gauges_say_what_the_cluster_status_says():
    busy = WorkerStatus("decode-0", "decode", "ready", "", 1, 2, 3, 4, 5, 25, 10, 100, 77)
    empty = WorkerStatus("prefill-0", "prefill", "lost", "", 1, 0, 0, 0, 0, 0, 0, 0, 0)
    samples = scrape(Metrics(lambda: ClusterStatus(9, True, [busy, empty])))
    assert (samples["baton_requests_queued",], samples["baton_overloaded",]) == (9, 1)
    assert {key[0]: value for key, value in samples.items() if key[-1] == "decode-0"} == {
        "baton_worker_ready": 1,
        "baton_requests_running": 2,
        "baton_requests_waiting": 3,
        "baton_requests_reserved": 4,
        "baton_requests_paused": 5,
        "baton_kv_used_tokens": 25,
        "baton_kv_cached_tokens": 10,
        "baton_kv_total_tokens": 100,
        "baton_kv_usage_ratio": 0.25,
        "baton_prompt_tokens_computed_total": 77,
    }
    assert {value for key, value in samples.items() if key[-1] == "prefill-0"} == {0}


def test_only_requests_that_got_a_token_count_towards_times_and_the_hit_rate():
    metrics = idle_metrics()
    metrics.token(0.5, True)
    metrics.token(0.25, False)
    metrics.ended(Ended("a", Outcome.LENGTH, Served("p", "d", 0, 125, 375, 0, 0, 0), 16), 40)
    metrics.ended(Ended("b", Outcome.QUEUE_FULL, Served(None, None, 0, 1, 0, 0, 0, 0), 0), 1000)
    expected = {
        ("baton_requests_total", "length"): 1,
        ("baton_requests_total", "queue_full"): 1,
        ("baton_prompt_tokens_total",): 40,
        ("baton_cached_prompt_tokens_total",): 16,
        ("baton_generated_tokens_total",): 2,
        ("baton_time_to_first_token_seconds_sum",): 0.5,
        ("baton_inter_token_latency_seconds_sum",): 0.25,
        ("baton_queue_time_seconds_sum",): 0.125,
        ("baton_prefill_time_seconds_sum",): 0.375,
    }
    assert expected.items() <= scrape(metrics).items()


def test_steps_and_observations_are_counted():
    metrics = idle_metrics()
    metrics.step("decode-0", StepTimed(3, 0, 0.5, 0.25))
    for observation in (
        ports.RequestPreempted(Rank(offline=True), by=Rank(priority=-1)),
        ports.RequestPreempted(Rank(priority=3), by=Rank()),
        ports.HandOffCompleted(4096, 0.125),
        ports.HandOffAbandoned("a", "corrupt"),
        ports.RequestMigrated(is_failover=True),
        ports.WorkerLost("decode-0", "killed", 1),
    ):
        metrics.observe(observation)
    samples = scrape(metrics)
    expected = {
        ("baton_batch_size_tokens_sum", "decode", "decode-0"): 3,
        ("baton_step_seconds_total", "decode-0"): 0.5,
        ("baton_engine_seconds_total", "decode-0"): 0.25,
        ("baton_preemptions_total", "high", "offline"): 1,
        ("baton_preemptions_total", "normal", "low"): 1,
        ("baton_handoff_bytes_total",): 4096,
        ("baton_handoff_time_seconds_sum",): 0.125,
        ("baton_handoff_failures_total",): 1,
        ("baton_migrations_total", "failover"): 1,
        ("baton_workers_lost_total", "decode-0"): 1,
    }
    assert expected.items() <= samples.items()
    assert ("baton_batch_size_tokens_sum", "prefill", "decode-0") not in samples
