"""Holds a request's commands back while its grammar compiles on another thread, so that steps go on."""

import socket
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from llguidance import LLMatcher

from workers.grammars import Grammars
from workers.request import Key
from workers.wire import messages as wire

_THREADS = 2
"""A small grammar need not wait for one large one."""
_RINGS_PER_READ = 4096


@dataclass(slots=True)
class _Held:
    grammar: str
    compiled: Future[LLMatcher]
    commands: list[wire.Command]


class GrammarGate:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        # Making the tokenizer holds the GIL, so it is done before there are streams to stall.
        _ = grammars.tokenizer
        self._held: dict[Key, _Held] = {}
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="grammar")
        self._bell, self._ringer = socket.socketpair()
        self._bell.setblocking(False)
        self._ringer.setblocking(False)

    def fileno(self) -> int:
        """Readable when `release` may have something."""
        return self._bell.fileno()

    def holds(self, command: wire.Command) -> bool:
        if isinstance(command, wire.Renew | wire.SetOverloaded):
            return False
        if command.key in self._held:
            if isinstance(command, wire.Cancel):
                self._drop(command.key)
                return False
            self._held[command.key].commands.append(command)
            return True
        grammar = isinstance(command, wire.Start | wire.Reserve) and command.record.sampling.grammar
        if not grammar or self._grammars.is_compiled(grammar):
            return False
        compiled = next((held.compiled for held in self._held.values() if held.grammar == grammar), None)
        self._held[command.key] = _Held(grammar, compiled or self._compile(grammar), [command])
        return True

    def release(self) -> Iterator[wire.Command]:
        """Handle each command before taking the next: only so many grammars are kept."""
        with suppress(BlockingIOError):
            self._bell.recv(_RINGS_PER_READ)
        for key in [key for key, held in self._held.items() if held.compiled.done()]:
            held = self._held.pop(key)
            self._grammars.keep(held.grammar, held.compiled.result())
            yield from held.commands

    def clear(self) -> None:
        for key in list(self._held):
            self._drop(key)

    def _compile(self, grammar: str) -> Future[LLMatcher]:
        compiled = self._threads.submit(self._grammars.compile, grammar)
        compiled.add_done_callback(lambda _: self._ring())
        return compiled

    def _ring(self) -> None:
        # A cancellation rings on the step loop's thread, which must not wait for itself to listen.
        with suppress(BlockingIOError):
            self._ringer.send(b"\0")

    def _drop(self, key: Key) -> None:
        compiled = self._held.pop(key).compiled
        if all(held.compiled is not compiled for held in self._held.values()):
            compiled.cancel()
