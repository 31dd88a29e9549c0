"""Clients that hang up, stall or send too much."""

import copy
import http.client
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from router.backend import Outcome
from tests.router.gateway.harness import PATIENCE_S, error_in, raw_completion, serving, wait_until

WORD = 26843


def read_until(connection, marker):
    data = b""
    while marker not in data:
        chunk = connection.recv(65536)
        assert chunk, data
        data += chunk
    return data


@pytest.fixture(scope="module")
def _impatient(vocabulary):
    with serving(vocabulary, client_timeout_s=0.3) as gateway:
        yield gateway


@pytest.fixture
def impatient(_impatient):
    _impatient.backend.reset()
    return _impatient


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", [[], [WORD]])
def test_a_hang_up_cancels_without_waiting_for_another_token(gateway, stream, tokens):
    gateway.backend.tokens, gateway.backend.outcome = tokens, None
    with gateway.connect(raw_completion(stream=stream)) as connection:
        gateway.record()
        if stream and tokens:
            read_until(connection, b"data: ")
    assert gateway.outcome() is Outcome.CANCELLED


def test_a_hang_up_in_the_body_submits_nothing(gateway):
    gateway.connect(raw_completion()[:-3]).close()
    assert gateway.http.get("/live").status_code == 200
    assert gateway.backend.records.empty()


def test_a_reader_that_falls_behind_is_dropped_and_told_why(gateway):
    gateway.backend.tokens = itertools.repeat(WORD)
    with gateway.connect(raw_completion(stream=True)) as connection:
        assert gateway.outcome() is Outcome.CANCELLED
        received = read_until(connection, b"\r\n0\r\n\r\n")
    assert b"reader_too_slow" in received
    assert b"[DONE]" not in received


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_that_never_returns_loses_its_connection(impatient, stream):
    # The whole response is too large for the kernel, but below the transport's default high-water mark.
    impatient.backend.tokens = itertools.repeat(WORD, 15_000)
    with impatient.connect(raw_completion(stream=stream)):
        impatient.outcome()
        wait_until(lambda: not impatient.server.server_state.connections)


@pytest.mark.parametrize("sent", [b"", b"POST /v1/completions HT", raw_completion()[:-3]], ids=len)
def test_a_request_that_never_ends_loses_its_connection(impatient, sent):
    with impatient.connect(sent) as connection:
        assert connection.recv(1) == b""


def test_waiting_for_the_first_token_has_no_timeout(impatient):
    impatient.backend.outcome = None
    with impatient.connect(raw_completion(stream=True)) as waiting:
        impatient.record()
        with impatient.connect() as later:
            assert later.recv(1) == b""
        waiting.setblocking(False)
        with pytest.raises(BlockingIOError):
            waiting.recv(1)
    assert impatient.outcome() is Outcome.CANCELLED


def test_a_large_body_is_refused_on_its_declared_length(gateway):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4194305\r\n\r\n"
    with gateway.connect(head) as connection:
        assert read_until(connection, b"max_body_bytes").startswith(b"HTTP/1.1 413")


def test_a_large_body_of_undeclared_length_is_refused(gateway):
    response = gateway.http.post("/v1/completions", content=itertools.repeat(b" " * 2**20, 5))
    assert "4194304" in error_in(response, 413)["message"]


def test_endless_headers_are_refused(gateway):
    with gateway.connect(b"GET /live HTTP/1.1\r\nX: " + b"x" * 2**16) as connection:
        assert read_until(connection, b"headers are larger").startswith(b"HTTP/1.1 400")


def test_others_are_served_while_a_large_prompt_is_tokenized(vocabulary):
    started, release, threads = threading.Event(), threading.Event(), {}

    def tokenize(text):
        threads[len(text)] = threading.current_thread().name
        if len(text) > 1000:
            started.set()
            assert release.wait(PATIENCE_S)
        return [WORD]

    slow = copy.copy(vocabulary)
    slow.tokenize = tokenize
    with serving(slow) as gateway, ThreadPoolExecutor() as clients:
        large = clients.submit(gateway.complete, prompt="x" * 5000)
        assert started.wait(PATIENCE_S)
        assert gateway.complete(prompt="x").status_code == 200
        release.set()
        assert large.result().status_code == 200
    assert threads[5000].startswith("intake")
    assert not threads[1].startswith("intake")


def test_a_reader_that_stalls_and_returns_gets_every_token_in_order(gateway, vocabulary):
    tokens = [token for token in range(1000, 3000) if vocabulary.token_bytes[token].strip().isalpha()]
    gateway.backend.tokens, gateway.backend.outcome = tokens, None
    expected = [vocabulary.token_bytes[token].decode() for token in tokens]
    with gateway.connect(raw_completion(stream=True)) as connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        time.sleep(0.05)
        lines = (line for line in response if line.strip())
        texts = [json.loads(line[6:])["choices"][0]["text"] for line in itertools.islice(lines, len(tokens))]
        response.close()
    assert texts == expected
    assert gateway.outcome() is Outcome.CANCELLED
