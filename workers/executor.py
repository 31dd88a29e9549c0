"""Carries out a plan on the engine."""

from collections.abc import Callable, Iterable

from workers.engine.interface import Chunk, Engine, EngineError, Logits
from workers.grammars import Grammars
from workers.request import Scores
from workers.sampling import log_probabilities, sample, score
from workers.scheduling.batching import Work
from workers.scheduling.job import Job
from workers.scheduling.memory_ops import MemoryOp, Park, Restore, Share, Trim


class Executor:
    def __init__(self, engine: Engine, clock: Callable[[], float]) -> None:
        self.engine = engine
        self.grammars = Grammars(engine)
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
        chunks, finishing, sampled = [], [], []
        engine_s = 0.0
        for job, start, length, _ in work:
            self.check(job)
            is_last = length == job.remaining
            is_prompt = start < len(job.record.prompt)
            chunk = Chunk(job.sequence_id, start, job.tokens[start : start + length], is_prompt, is_last)
            if (top := job.record.sampling.prompt_top_logprobs) is not None:
                started_s = self._clock()
                sampled += self._score_prompt(job, chunk, top)
                engine_s += self._clock() - started_s
                continue
            chunks.append(chunk)
            if is_last:
                finishing.append(job)
        if chunks:
            started_s = self._clock()
            rows = self.engine.forward(chunks)
            engine_s += self._clock() - started_s
            sampled += [(job, self._choose(job, logits)) for job, logits in zip(finishing, rows, strict=True)]
        return sampled, engine_s

    def _score_prompt(self, job: Job, chunk: Chunk, top: int) -> list[tuple[Job, int]]:
        # After a pause, positions may be computed a second time.
        del job.prompt_scores[chunk.start :]
        sampled = []
        for following, logits in enumerate(self.engine.forward_each(chunk), chunk.start + 1):
            if following < len(job.tokens):
                job.prompt_scores.append(score(log_probabilities(logits), job.tokens[following], top))
            else:
                sampled.append((job, self._choose(job, logits)))
        return sampled

    def _choose(self, job: Job, logits: Logits) -> int:
        sampling = job.record.sampling
        logprobs = None if sampling.top_logprobs is None else log_probabilities(logits)
        if sampling.grammar:
            self.grammars.restrict(job, logits)
        token = sample(logits, sampling, job.tokens, job.prompt_length, self.engine.end_tokens)
        if logprobs is not None or job.prompt_scores:
            own = None if logprobs is None else score(logprobs, token, sampling.top_logprobs or 0)
            job.scores[job.generated] = Scores(own, tuple(job.prompt_scores))
        return token

    def check(self, job: Job) -> None:
        """Going on with a wrong ledger would give fluent nonsense, so a disagreement is fatal."""
        if (length := self.engine.length(job.sequence_id)) != job.computed:
            raise EngineError(f"the ledger has {job.computed} cells for {job.key}, the engine {length}")
