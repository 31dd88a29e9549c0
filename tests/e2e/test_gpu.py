"""KV moves between GPU and CPU workers, in both directions."""

import os
import signal

import pytest

from tests.e2e.harness import Cluster
from tests.e2e.traffic import Stream, complete, computed, continuation, counting, wait_until_idle
from tests.gpu import needs_gpu


@needs_gpu
@pytest.mark.parametrize(("prefill_layers", "decode_layers"), [(-1, 0), (0, -1), (-1, -1), (10, 20)])
def test_hand_off_and_failover(model_path, prefill_layers, decode_layers):
    settings = {
        "router.disaggregate": "always",
        "prefill.gpu_layers": prefill_layers,
        "decode.gpu_layers": decode_layers,
    }
    with Cluster(model_path, settings) as cluster:
        body = counting(600, 40)
        assert complete(cluster, body).choices[0].text == continuation(body)
        assert computed(cluster) == {"prefill-0": 600, "decode-0": 0}

        victim = cluster.worker_pids()["decode-0"]
        with Stream(cluster, counting(100, 800)) as stream:
            stream.read_to(20)
            os.kill(victim, signal.SIGKILL)
            assert stream.finish() == continuation(stream.body)
        assert stream.baton["migrations"] >= 1
        wait_until_idle(cluster)
