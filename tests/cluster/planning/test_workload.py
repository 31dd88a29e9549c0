import json

import pytest

from cluster.errors import BatonError
from cluster.planning.demand import within_context
from cluster.planning.traces import read_trace
from cluster.planning.workload import Arrival, Kind, Workload, parse_kind, poisson

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2023-11-16 18:15:46.5000000,374,44\n2023-11-16 18:15:48.7500000,1200,7\n"


def trace(tmp_path, text, encoding="utf-8"):
    (tmp_path / "trace").write_text(text, encoding, newline="")
    return read_trace(tmp_path / "trace")


def mooncake(*rows):
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    return "".join(json.dumps(dict(zip(names, row, strict=False))) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (AZURE, "utf-8"),
        (AZURE.replace("\n", "\r\n").replace(",", "\t"), "utf-16"),
        ("Monday's requests;;\n;;\n" + AZURE.replace(",", ";") + ";;\n", "utf-8-sig"),
        (AZURE.replace("ContextTokens", '"context tokens"').replace(",", ", "), "utf-8"),
        ("id,GeneratedTokens,TIMESTAMP,ContextTokens\nb,7.0,2023-11-16T19:15:48.75+01:00,1200\n"
         "a,44,2023-11-16T18:15:46.5Z,374\n", "utf-8"),
    ],
)  # fmt: skip
def test_an_azure_trace_is_read_as_spreadsheets_save_it(tmp_path, text, encoding):
    assert trace(tmp_path, text, encoding).arrivals == [Arrival(0, 374, 44), Arrival(2.25, 1200, 7)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no requests"),
        (HEADER, "holds no requests"),
        ("a,b\n1,2\n", "is not a trace"),
        (HEADER + "11/12/2023 18:15:46,1,1\n", "line 2: TIMESTAMP is '11/12/2023 18:15:46'"),
        (HEADER + "2023-11-16 18:15,1,1\n", "line 2: TIMESTAMP"),
        (AZURE.replace("1200", "1.200"), "line 3: ContextTokens is '1.200'"),
        (AZURE.replace("1200", "1,200"), "line 3: it has 4 cells"),
        (AZURE.replace(",7", ","), "line 3: GeneratedTokens is missing"),
        (mooncake((0, 5, 5)) + '{"timestamp": 1', "line 2: not one JSON object"),
        (mooncake((0, 5, 5), (1, -5, 5)), "line 2: input_length is -5"),
        (mooncake((float("nan"), 5, 5)), "line 1: timestamp is nan"),
        (mooncake((0, 5, 5, [[1]])), "hash_ids is not a list"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(BatonError, match=message):
        trace(tmp_path, text)


@pytest.mark.parametrize("factor", [1, 1 / 4, 0.3])
def test_equal_hash_ids_make_equal_prefixes_at_any_scale(tmp_path, factor):
    rows = (500, 1400, 9, [2**70, 7, 8]), (1500, 1100, 9, [2**70, 7, 9]), (2500, 600, 9), (2500, 600, 9)
    workload = trace(tmp_path, mooncake(*rows)).scaled(factor, 1)
    first, second, third, fourth = map(workload.prompt, range(4))
    shared = round(1024 * factor)
    assert [len(first), len(third)] == [1400 * factor, 600 * factor]
    assert first[:shared] == second[:shared] and first[shared] != second[shared]
    assert len({first[0], third[0], fourth[0]}) == 3
    assert workload.cached_at_best() == [0, shared, 0, 0]
    assert [each.at_s for each in workload.at_rate(3).arrivals] == [0, 0.5, 1, 1]


def test_lengths_and_a_rate_make_a_seeded_mix():
    kinds = [parse_kind("3x 10-20:5"), parse_kind("900:1-2")]
    assert kinds == [Kind((10, 20), (5, 5), 3), Kind((900, 900), (1, 2), 1)]
    workload = poisson(kinds, 4, 2000, 1)
    assert workload == poisson(kinds, 4, 2000, 1) != poisson(kinds, 4, 2000, 2)
    assert workload.rate == pytest.approx(4, rel=0.01)
    assert {each.prompt_tokens for each in workload.arrivals} == {*range(10, 21), 900}
    assert sum(each.prompt_tokens == 900 for each in workload.arrivals) == pytest.approx(500, abs=60)


@pytest.mark.parametrize("text", ["512", "0:5", "9-3:5", "0x5:5", "5:5:5", "-5:5", "1,000:5"])
def test_bad_lengths_are_refused(text):
    with pytest.raises(BatonError, match="--lengths"):
        parse_kind(text)


def test_a_few_requests_beyond_the_context_are_left_out_and_many_are_an_error():
    arrivals = [Arrival(0, 100, 1), *(Arrival(1 + index, 99, 1) for index in range(9))]
    assert within_context(Workload(arrivals), 100, 100).arrivals == [Arrival(at, 99, 1) for at in range(9)]
    with pytest.raises(BatonError, match=r"1 of 9 requests exceed .* the longest has 101. Choose a model"):
        within_context(Workload(arrivals[:9]), 100, 100)
    with pytest.raises(BatonError, match="Raise kv_tokens"):
        within_context(Workload(arrivals[:9]), 100, 8192)
