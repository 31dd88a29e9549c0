"""One accepted request, from `Backend.submit` to the last byte of its response."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from router.backend import Backend, Ended, Outcome
from router.gateway.answers import Answer, error_event
from router.gateway.errors import ApiError, error_of
from router.gateway.server import WRITE_CHUNK
from router.text import TextAssembler
from workers.request import Record

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Response, ABC):
    """The router's `Listener` on one side and an ASGI response on the other."""

    def __init__(self, backend: Backend, record: Record, text: TextAssembler, answer: Answer) -> None:
        super().__init__()
        self._backend = backend
        self._record = record
        self._text = text
        self._answer = answer
        self._ended: Ended | None = None
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_for_hang_up(receive))
        try:
            self._backend.submit(self._record, self)
            await self._respond(scope, receive, send)
        finally:
            watcher.cancel()
            self._end(Outcome.CANCELLED)

    def on_token(self, token: int) -> None:
        self._on_text(self._text.push(token))
        if self._text.stopped:
            self._end(Outcome.STOP)

    def on_end(self, ended: Ended) -> None:
        self._ended = ended
        self._news.set()

    @abstractmethod
    def _on_text(self, text: str) -> None:
        """Called for every token, with the text that it settles."""

    @abstractmethod
    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    def _end(self, outcome: Outcome) -> None:
        if self._ended is None:
            self._backend.end(self._record.request_id, outcome)

    async def _watch_for_hang_up(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._end(Outcome.CANCELLED)


class WholeReply(Reply):
    def __init__(self, backend: Backend, record: Record, text: TextAssembler, answer: Answer) -> None:
        super().__init__(backend, record, text, answer)
        self._pieces: list[str] = []

    def _on_text(self, text: str) -> None:
        self._pieces.append(text)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        while self._ended is None:
            await self._news.wait()
        if error := error_of(self._ended):
            response = error.response()
        else:
            body = self._answer.whole(
                "".join(self._pieces) + self._text.flush(), self._text.tokens, self._ended
            )
            response = Response(body, media_type="application/json")
        await response(scope, receive, send)


class StreamReply(Reply):
    def __init__(
        self, backend: Backend, record: Record, text: TextAssembler, answer: Answer, max_unsent_bytes: int
    ) -> None:
        super().__init__(backend, record, text, answer)
        self._max_unsent_bytes = max_unsent_bytes
        self._unsent = bytearray()
        self._opened = False
        self._dropped = False
        self._call_soon = asyncio.get_running_loop().call_soon
        self._write_chunk: Callable[[bytes], bool] | None = None
        """Set while `_respond` has nothing in hand that a write could overtake."""

    def _on_text(self, text: str) -> None:
        was_flushed = not self._unsent
        if not self._opened:
            self._opened = True
            self._unsent += self._answer.first_event(text, self._text.tokens).encode()
        elif text:
            self._unsent += self._answer.next_event(text, self._text.tokens).encode()
        else:
            return
        if was_flushed:
            # Not at once: a router that is behind has more tokens in this turn, and they share the write.
            self._call_soon(self._flush)
        if len(self._unsent) > self._max_unsent_bytes:
            self._dropped = True
            self._unsent.clear()
            self._end(Outcome.CANCELLED)

    def _flush(self) -> None:
        if not self._unsent:
            return
        if self._write_chunk and self._write_chunk(bytes(self._unsent)):
            self._unsent.clear()
        else:
            self._news.set()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The status waits for the first token, so that a late refusal is not dressed as a 200.
        await self._news.wait()
        if not self._opened and self._ended is not None and (error := error_of(self._ended)):
            await error.response()(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while self._ended is None:
            self._news.clear()
            await send({"type": "http.response.body", "body": self._take_unsent(), "more_body": True})
            self._write_chunk = scope["state"][WRITE_CHUNK]
            await self._news.wait()
            self._write_chunk = None
        ending = self._ending(self._ended)
        await send({"type": "http.response.body", "body": self._take_unsent() + ending.encode()})

    def _take_unsent(self) -> bytes:
        data = bytes(self._unsent)
        self._unsent.clear()
        return data

    def _ending(self, ended: Ended) -> str:
        if self._dropped:
            message = (
                f"The client fell more than {self._max_unsent_bytes} bytes behind (gateway.max_unsent_bytes)."
            )
            return error_event(ApiError(400, message, code="reader_too_slow"))
        if error := error_of(ended):
            return error_event(error)
        tokens, held = self._text.tokens, self._text.flush()
        return (self._answer.next_event(held, tokens) if held else "") + self._answer.last_events(
            tokens, ended
        )
