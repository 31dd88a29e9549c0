"""A number of workers for each role, and the ids that go with it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from workers.settings import Role


def pool_of(worker_id: str) -> Role:
    """The role that a worker was launched in. It may serve in the other."""
    return Role(worker_id.rpartition("-")[0])


@dataclass(frozen=True, slots=True)
class Size:
    prefill: int
    decode: int

    @classmethod
    def counting(cls, roles: Iterable[Role]) -> Self:
        every = list(roles)
        return cls(every.count(Role.PREFILL), every.count(Role.DECODE))

    @property
    def total(self) -> int:
        return self.prefill + self.decode

    def of(self, role: Role) -> int:
        return self.prefill if role is Role.PREFILL else self.decode

    def plus(self, role: Role, change: int) -> "Size":
        if role is Role.PREFILL:
            return Size(self.prefill + change, self.decode)
        return Size(self.prefill, self.decode + change)

    def ids(self) -> list[str]:
        return [f"{role}-{index}" for role in Role for index in range(self.of(role))]

    def __str__(self) -> str:
        return f"{self.prefill} prefill and {self.decode} decode"
