"""Routing by adapter, and by the states of a model that cannot share cells."""

from dataclasses import replace

from tests.router.core.clusters import Cluster, record, served, spec, text


def ask(cluster, request):
    cluster.finish_exactly(transcript := cluster.submit(request))
    return transcript


def test_a_request_goes_where_its_adapter_is_loaded():
    cluster = Cluster(
        *(spec(f"{role}-{n}", adapter_slots=1) for role in ("prefill", "decode") for n in range(2))
    )
    together = [cluster.submit(replace(record(), adapter=name)) for name in "ab"]
    cluster.finish_exactly(*together)
    homes = {
        name: (served(one).prefill_worker, served(one).decode_worker)
        for name, one in zip("ab", together, strict=True)
    }
    assert not set(homes["a"]) & set(homes["b"])
    for name in "bbaab":
        found = served(ask(cluster, replace(record(), adapter=name)))
        assert (found.prefill_worker, found.decode_worker) == homes[name]


def test_a_conversation_returns_to_the_worker_that_has_its_last_state():
    workers = [spec(name, state_bytes=4096) for name in ("prefill-0", "prefill-1", "decode-0", "decode-1")]
    cluster = Cluster(*workers, disaggregate="auto")
    firsts = [cluster.submit(record(200, 40)) for _ in range(2)]
    cluster.finish_exactly(*firsts)
    for first in firsts:
        second = ask(cluster, record((*first.record.prompt, *first.tokens, *text(12)), 5))
        assert second.endings[0].cached_tokens == 239
        assert served(second).prefill_worker == served(first).decode_worker
