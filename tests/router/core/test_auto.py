"""`router.disaggregate=auto`: one test for each row of the routing table in docs/architecture.md."""

from dataclasses import replace

import pytest

from router.core import ports
from tests.router.core.clusters import COSTS, Cluster, record, served, spec, text

ROOMY = {"kv_tokens": 16384, "slots": 32, "max_batch_tokens": 64, "target_step_ms": 50}


def auto(*ids, **router):
    specs = [spec(one, **ROOMY) if isinstance(one, str) else one for one in ids or ("prefill-0", "decode-0")]
    return Cluster(*specs, disaggregate="auto", **router)


def holder(cluster, transcript):
    return cluster.request(transcript).holder.worker.id


def start_streams(cluster, number, max_tokens):
    streams = [cluster.submit(record(4, max_tokens), 0.1 * index) for index in range(number)]
    cluster.run_until(lambda: all(one.tokens for one in streams))
    return streams


def test_a_long_prompt_is_handed_off_and_its_next_turn_stays_with_the_conversation():
    cluster = auto()
    first = cluster.submit(record(text(400), 20))
    cluster.finish_exactly(first)
    second = cluster.submit(record((*text(400), *first.tokens, *text(4, 1)), 20))
    cluster.finish_exactly(second)
    assert (served(first).prefill_worker, served(first).decode_worker) == ("prefill-0", "decode-0")
    assert (served(second).prefill_worker, served(second).handoff_bytes) == ("decode-0", 0)
    assert second.endings[0].cached_tokens == 416


def test_an_idle_decode_worker_shares_a_queue_of_prompts():
    cluster = auto()
    prompts = [cluster.submit(record(400, 2)) for _ in range(4)]
    cluster.finish_exactly(*prompts)
    assert cluster.worker_status("decode-0").prompt_tokens_computed == pytest.approx(800, abs=400)


def test_a_prompt_that_crawls_beside_streams_moves_to_an_idle_prefill_worker_with_its_kv():
    cluster = auto()
    ahead, prompt = cluster.submit(record(700, 1)), cluster.submit(record(2000, 2))
    cluster.run_for(0.05)
    assert holder(cluster, prompt) == "decode-0"
    streams = start_streams(cluster, 3, 300)
    cluster.finish_exactly(ahead, prompt, *streams)
    assert served(prompt).prefill_worker == "prefill-0"
    assert sum(worker.prompt_tokens_computed for worker in cluster.core.status().workers) < 2700 + 100
    assert None in [handed.wait_s for handed in cluster.seen(ports.HandOffCompleted)]


def test_an_idle_prefill_worker_takes_streams_and_hands_them_on_when_a_prompt_arrives():
    cluster = auto()
    streams = start_streams(cluster, 24, 400)
    cluster.run_for(1)
    assert [holder(cluster, one) for one in streams].count("prefill-0") >= 3
    prompt = cluster.submit(record(3000, 2))
    cluster.run_for(0.5)
    assert holder(cluster, prompt) == "prefill-0"
    assert {holder(cluster, one) for one in streams} == {"decode-0"}
    cluster.finish_exactly(prompt, *streams)
    assert max(served(one).migrations for one in streams) <= 3


def test_overload_begins_under_a_deep_backlog_and_ends_with_it():
    cluster = auto()
    burst = [cluster.submit(record(300, 30)) for _ in range(30)]
    cluster.run_for(0.1)
    assert cluster.core.status().overloaded
    assert all(node.worker.scheduler.batcher.overloaded for node in cluster.nodes.values())
    cluster.finish_exactly(*burst)
    assert not any(node.worker.scheduler.batcher.overloaded for node in cluster.nodes.values())
    assert {served(one).prefill_worker for one in burst} == {"prefill-0", "decode-0"}
    assert {served(one).decode_worker for one in burst} == {"prefill-0", "decode-0"}


@pytest.mark.parametrize(("prompt", "number", "slo_s"), [(300, 30, 600), (40, 8, 0.001)])
def test_neither_patient_clients_nor_impossible_deadlines_bring_overload(prompt, number, slo_s):
    cluster = auto()
    for _ in range(number):
        cluster.submit(record(prompt, 5, slo_s=slo_s))
    cluster.run_for(0.1)
    assert not cluster.core.status().overloaded


def test_unequal_workers_get_fitting_shares():
    slow = replace(COSTS, base_s=0.03, tiled_token_s=3 * COSTS.tiled_token_s, tiled_attention_s=3e-6)
    cluster = Cluster(
        spec("prefill-0", **ROOMY), spec("prefill-1", costs=slow, **ROOMY), spec("decode-0", **ROOMY)
    )
    cluster.finish_exactly(*(cluster.submit(record(256, 1)) for _ in range(40)))
    fast, slow, _ = (worker.prompt_tokens_computed for worker in cluster.core.status().workers)
    assert fast / slow == pytest.approx(3, abs=0.7)


@pytest.mark.parametrize("own_tokens", [16, 24])
@pytest.mark.parametrize("each", [1, 2])
def test_a_burst_with_one_prefix_computes_it_once(each, own_tokens):
    cluster = auto(*(f"{role}-{number}" for role in ("prefill", "decode") for number in range(each)))
    cluster.finish_exactly(
        *(cluster.submit(record(text(800) + text(own_tokens, own), 10)) for own in range(1, 13))
    )
    computed = sum(worker.prompt_tokens_computed for worker in cluster.core.status().workers)
    assert computed == pytest.approx(800 + 12 * own_tokens, abs=2 * own_tokens)
