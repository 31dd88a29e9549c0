"""Public request traces: lengths and times, without text. They are not part of this repository."""

import csv
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from random import Random

from scripts.benchmarks.errors import BenchmarkError
from scripts.benchmarks.workloads import Request, text

BLOCK_TOKENS = 512
"""Mooncake has one hash id for this many prompt tokens."""
REPLAYED_REQUESTS = 40


class TraceMissingError(BenchmarkError):
    pass


@dataclass(frozen=True, slots=True)
class Entry:
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Scale:
    prompt_divisor: int = 1
    output_divisor: int = 1
    time_factor: float = 1


def read_mooncake(path: Path) -> list[Entry]:
    rows = [json.loads(line) for line in path.read_text().splitlines() if line]
    return [
        Entry(row["timestamp"] / 1000, row["input_length"], row["output_length"], tuple(row["hash_ids"]))
        for row in rows
    ]


def read_azure(path: Path) -> list[Entry]:
    rows = list(csv.DictReader(path.read_text().splitlines()))
    times = [datetime.fromisoformat(row["TIMESTAMP"]) for row in rows]
    return [
        Entry((time - times[0]).total_seconds(), int(row["ContextTokens"]), int(row["GeneratedTokens"]))
        for time, row in zip(times, rows, strict=True)
    ]


@dataclass(frozen=True, slots=True)
class Trace:
    file_name: str
    source: str
    reader: Callable[[Path], list[Entry]]
    scale: Scale
    """Makes the trace's first requests about as much work as `mixed`, over as long a time."""

    def read(self, folder: Path | None) -> list[Entry]:
        if folder is None or not (folder / self.file_name).is_file():
            raise TraceMissingError(
                f"Save {self.source} as {self.file_name}, and name its folder in --traces or BATON_TRACES."
            )
        try:
            return self.reader(folder / self.file_name)
        except (KeyError, TypeError, ValueError) as error:
            raise BenchmarkError(f"{folder / self.file_name} is not {self.source}: {error!r}") from error


TRACES = {
    "azure": Trace(
        "azure_conversation.csv",
        "AzureLLMInferenceTrace_conv.csv of the GitHub repository Azure/AzurePublicDataset",
        read_azure,
        Scale(prompt_divisor=4, output_divisor=2, time_factor=2.5),
    ),
    "mooncake": Trace(
        "mooncake_conversation.jsonl",
        "FAST25-release/traces/conversation_trace.jsonl of the GitHub repository kvcache-ai/Mooncake",
        read_mooncake,
        Scale(prompt_divisor=64, output_divisor=8, time_factor=5),
    ),
}


def replay(entries: Sequence[Entry], words: Sequence[int], seed: int, scale: Scale) -> list[Request]:
    """Requests of the entries' shapes. Equal hash ids become equal tokens, so prefixes are really shared."""
    if BLOCK_TOKENS % scale.prompt_divisor:
        raise BenchmarkError(
            f"The prompt divisor must divide {BLOCK_TOKENS}; {scale.prompt_divisor} does not."
        )
    block_tokens = BLOCK_TOKENS // scale.prompt_divisor
    random = Random(f"trace {seed}")
    blocks: dict[int, tuple[int, ...]] = {}
    requests = []
    for entry in entries:
        prompt: list[int] = []
        for hash_id in entry.hash_ids:
            if hash_id not in blocks:
                blocks[hash_id] = text(words, random, block_tokens)
            prompt += blocks[hash_id]
        prompt_tokens = max(1, math.ceil(entry.prompt_tokens / scale.prompt_divisor))
        prompt += text(words, random, max(0, prompt_tokens - len(prompt)))
        arrival_s = (entry.arrival_s - entries[0].arrival_s) * scale.time_factor
        max_tokens = max(1, math.ceil(entry.output_tokens / scale.output_divisor))
        requests.append(Request(arrival_s, tuple(prompt[:prompt_tokens]), max_tokens))
    return requests
