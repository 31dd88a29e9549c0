"""uvicorn, with limits that an ASGI application cannot enforce because it never sees the socket."""

import asyncio
import math
from functools import partial

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from router.gateway.settings import GatewaySettings

MAX_HEAD_BYTES = 64 * 1024
WRITE_CHUNK = "baton.write_chunk"
"""The key of a function in the ASGI scope's state. It adds to a streamed response that has begun, without
waking the response's task and all the middleware above it, and returns False if the client is not ready."""


class _Connection(HttpToolsProtocol):
    """Closes the connection of a client that stops sending its request or reading its response."""

    client_timeout_s: float
    _request_timer: asyncio.TimerHandle | None = None
    _reader_timer: asyncio.TimerHandle | None = None
    _head_bytes: int | None = None
    """How much of an unfinished request line and headers has come."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # With no allowance, `pause_writing` reports any byte that the kernel did not take, the last ones too.
        transport.set_write_buffer_limits(high=0)
        self._expect_request()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._request_timer)
        _cancel(self._reader_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The request's headers are larger than {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        self._expect_request()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()
        self.scope["state"][WRITE_CHUNK] = partial(_write_chunk, self.cycle)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self.transport.is_closing():
            self._expect_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        # `close` would wait for the reader.
        self._reader_timer = self.loop.call_later(self.client_timeout_s, self.transport.abort)

    def resume_writing(self) -> None:
        _cancel(self._reader_timer)
        super().resume_writing()

    def _expect_request(self) -> None:
        _cancel(self._request_timer)
        self._request_timer = self.loop.call_later(self.client_timeout_s, self._close_unless_answering)

    def _close_unless_answering(self) -> None:
        if self.cycle is None or self.cycle.more_body or self.cycle.response_complete:
            self.transport.close()


def _write_chunk(cycle: RequestResponseCycle, data: bytes) -> bool:
    if cycle.flow.write_paused or cycle.disconnected or not cycle.chunked_encoding:
        return False
    cycle.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
    return True


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()


def server_config(app: ASGIApp, settings: GatewaySettings) -> uvicorn.Config:
    """For `uvicorn.Server(config).serve([listening_socket])` on the backend's event loop."""

    class Connection(_Connection):
        client_timeout_s = settings.client_timeout_s

    return uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        # A query string may hold a key.
        access_log=False,
        server_header=False,
        timeout_keep_alive=math.ceil(settings.client_timeout_s),
    )
