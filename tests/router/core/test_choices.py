"""Requests that follow a leader, score their prompts, or fail their grammars."""

from dataclasses import replace

import pytest

from router.backend import Outcome
from tests.router.core.clusters import Cluster, asking, outcome, record, served, spec


def follow(cluster, leader, count=2):
    cluster.run_until(lambda: len(leader.tokens) >= 2)
    leader_id = leader.record.request_id
    return [
        cluster.submit(replace(leader.record, request_id=f"{leader_id}-{n}"), leader_id=leader_id)
        for n in range(count)
    ]


def computed(cluster):
    return sum(worker.prompt_tokens_computed for worker in cluster.core.status().workers)


@pytest.mark.parametrize("disaggregate", ["always", "auto"])
def test_followers_decode_beside_their_leader_and_compute_only_the_prompts_last_block(disaggregate):
    cluster = Cluster("prefill-0", "decode-0", "decode-1", disaggregate=disaggregate)
    leader = cluster.submit(record(100, 40))
    followers = follow(cluster, leader)
    cluster.finish_exactly(leader, *followers)
    assert served(leader).handoff_bytes
    for follower in followers:
        assert served(follower).decode_worker == served(leader).decode_worker
        assert (served(follower).handoff_bytes, follower.endings[0].cached_tokens) == (0, 96)
    assert computed(cluster) == 100 + 2 * 4


@pytest.mark.parametrize("settings", [{"prefix_cache": False}, {"deterministic": True}], ids=str)
def test_followers_keep_to_the_roles_where_no_kv_can_be_shared(settings):
    cluster = Cluster(spec("prefill-0", **settings), spec("decode-0", **settings))
    leader = cluster.submit(record(100, 40))
    cluster.finish_exactly(leader, *follow(cluster, leader))
    assert cluster.worker_status("decode-0").prompt_tokens_computed == 0


def test_followers_are_refused_neither_by_a_full_queue_nor_by_a_shutdown():
    cluster = Cluster("prefill-0", spec("decode-0", slots=1), max_queue=0)
    leader = cluster.submit(record(100, 10))
    followers = follow(cluster, leader, 8)
    cluster.core.close()
    cluster.finish_exactly(leader, *followers)


def test_a_prompt_that_is_to_be_scored_is_not_drawn_to_a_decode_worker_by_its_cache():
    cluster = Cluster(disaggregate="auto")
    stream = cluster.submit(record(100, 200))
    cluster.run_until(lambda: len(stream.tokens) >= 2)
    scorer = cluster.submit(asking(record(stream.record.prompt, 1), prompt_top_logprobs=0))
    cluster.finish_exactly(stream, scorer)
    assert (served(scorer).prefill_worker, served(scorer).migrations) == ("prefill-0", 0)
    assert len(scorer.scores[0].prompt) == 99


def test_a_grammar_that_fails_on_the_worker_gives_an_error_and_no_token():
    cluster = Cluster()
    failed = cluster.submit(asking(record(), grammar="start: missing"))
    cluster.finish_exactly()
    assert (outcome(failed), failed.tokens) == (Outcome.FAILED, [])
    assert "too complex" in failed.endings[0].reason
