"""Virtual time, and links that deliver in order as TCP does."""

import heapq
from collections.abc import Callable, Hashable
from itertools import count
from typing import TypeAlias

Action: TypeAlias = Callable[[], None]


class Timeline:
    def __init__(self) -> None:
        self.now = 0.0
        self.latency_s: Callable[[], float] = lambda: 0.0002
        self.copies: Callable[[], int] = lambda: 1
        """How many times the next message is delivered."""
        self._events: list[tuple[float, int, Action]] = []
        self._order = count()
        self._last_delivery_s: dict[Hashable, float] = {}

    def at(self, time_s: float, action: Action) -> None:
        heapq.heappush(self._events, (time_s if time_s > self.now else self.now, next(self._order), action))

    def transmit(self, link: Hashable, sent_s: float, deliver: Action) -> None:
        time_s = max(sent_s + self.latency_s(), self._last_delivery_s.get(link, 0.0))
        self._last_delivery_s[link] = time_s
        for _ in range(self.copies()):
            self.at(time_s, deliver)

    def run(self, until_s: float, is_done: Callable[[], bool] = lambda: False) -> None:
        events = self._events
        while events and events[0][0] <= until_s:
            self.now, _, action = heapq.heappop(events)
            action()
            if is_done():
                return
        self.now = until_s
