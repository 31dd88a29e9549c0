"""Carries out a plan on the engine."""

from collections.abc import Callable, Iterable

from workers.engine.interface import Chunk, Engine, EngineError
from workers.sampling import sample
from workers.scheduling.batching import Work
from workers.scheduling.job import Job
from workers.scheduling.memory_ops import MemoryOp, Park, Restore, Share, Trim


class Executor:
    def __init__(self, engine: Engine, clock: Callable[[], float]) -> None:
        self.engine = engine
        self._clock = clock

    def apply(self, ops: Iterable[MemoryOp]) -> None:
        engine = self.engine
        for op in ops:
            match op:
                case Share(source_id, target_id, end):
                    engine.share(source_id, target_id, end)
                case Trim(sequence_id, start):
                    engine.trim(sequence_id, start)
                case Park(sequence_id, parked):
                    parked.pieces = [bytes(engine.export_range(sequence_id, *r)) for r in parked.ranges()]
                case Restore(sequence_id, parked, first):
                    for (start, end), piece in zip(parked.ranges(), parked.pieces, strict=True):
                        if start >= first and not engine.import_range(sequence_id, start, end, piece):
                            raise EngineError("the engine refused parked KV, though the ledger had room")

    def run(self, work: list[Work]) -> tuple[list[tuple[Job, int]], float]:
        """A token for each job whose chunk reaches its end, and the seconds spent in the engine."""
        chunks, finishing = [], []
        for job, start, length, _ in work:
            self.check(job)
            is_last = length == job.remaining
            is_prompt = start < len(job.record.prompt)
            chunks.append(
                Chunk(job.sequence_id, start, job.tokens[start : start + length], is_prompt, is_last)
            )
            if is_last:
                finishing.append(job)
        started_s = self._clock()
        rows = self.engine.forward(chunks)
        engine_s = self._clock() - started_s
        end_tokens = self.engine.end_tokens
        return [
            (job, sample(logits, job.record.sampling, job.tokens, len(job.record.prompt), end_tokens))
            for job, logits in zip(finishing, rows, strict=True)
        ], engine_s

    def check(self, job: Job) -> None:
        """Going on with a wrong ledger would give fluent nonsense, so a disagreement is fatal."""
        if (length := self.engine.length(job.sequence_id)) != job.computed:
            raise EngineError(f"the ledger has {job.computed} cells for {job.key}, the engine {length}")
