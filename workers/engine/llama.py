"""The real engine: one llama.cpp context, driven through the low-level API."""

import ctypes
from collections.abc import Iterator, Sequence

import llama_cpp
import numpy as np
from llguidance import LLTokenizer

from workers.engine import library
from workers.engine.calls import TILE_TOKENS, exact_calls, fast_calls, one_call, scoring_calls
from workers.engine.grammar_tokenizer import grammar_tokenizer
from workers.engine.interface import Bytes, Chunk, EngineError, Layout, Logits
from workers.engine.vocabulary import Vocabulary
from workers.model import ModelError, ModelInfo
from workers.settings import EngineSettings

_SEQUENCE_IDS = 256
_SCRATCH_ID = _SEQUENCE_IDS - 1
_MICROBATCH_TOKENS = 512
_BYTE_POINTER = ctypes.POINTER(ctypes.c_uint8)


class LlamaEngine:
    def __init__(
        self,
        model: ModelInfo,
        settings: EngineSettings,
        *,
        kv_tokens: int,
        slots: int,
        threads: int,
        max_batch_tokens: int = _MICROBATCH_TOKENS,
        gpu_layers: int = 0,
    ) -> None:
        shared = not settings.deterministic
        self.layout = Layout(
            shared=shared,
            cells=kv_tokens,
            sequence_ids=_SCRATCH_ID if shared else slots,
            cell_bytes=model.kv_bytes_per_token,
            tile_tokens=TILE_TOKENS,
            aligned=settings.deterministic,
        )
        layout_name = "shared" if shared else f"private-{slots}"
        self.fingerprint = f"{model.fingerprint}/{settings.kv_type}/{layout_name}/{llama_cpp.__version__}"

        loaded = llama_cpp.llama_model_load_from_file(bytes(model.path), library.model_parameters(gpu_layers))
        if not loaded:
            raise ModelError(f"cannot load {model.path}: {library.last_error()}")
        self._model, self._path = loaded, model.path
        has_cpu_layers = 0 <= gpu_layers <= llama_cpp.llama_model_n_layer(loaded)
        self._split_calls = (
            exact_calls if settings.deterministic else fast_calls if has_cpu_layers else one_call
        )

        parameters = llama_cpp.llama_context_default_params()
        # llama.cpp caps a batch at the context's size, and wants room for one output per sequence id.
        parameters.n_ctx = max(kv_tokens, _SEQUENCE_IDS)
        parameters.n_batch = max(max_batch_tokens, _MICROBATCH_TOKENS)
        parameters.n_ubatch = _MICROBATCH_TOKENS
        parameters.n_outputs_max = _SEQUENCE_IDS
        parameters.n_seq_max = _SEQUENCE_IDS if shared else slots
        parameters.kv_unified = shared
        parameters.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        # A lone token's attention is summed per thread, so its result would depend on the thread count.
        parameters.n_threads = 1 if settings.deterministic else threads
        parameters.n_threads_batch = threads
        parameters.no_perf = True
        context = llama_cpp.llama_init_from_model(self._model, parameters)
        if not context:
            llama_cpp.llama_model_free(self._model)
            raise ModelError(f"cannot allocate {kv_tokens} KV cells: {library.last_error()}")
        self._context = context
        memory, batch = llama_cpp.llama_get_memory(context), llama_cpp.llama_batch_ext_init(context)
        vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        assert memory and batch and vocabulary
        self._memory, self._batch = memory, batch
        self._vocabulary_size = llama_cpp.llama_vocab_n_tokens(vocabulary)
        self.end_tokens = frozenset(
            token for token in range(self._vocabulary_size) if llama_cpp.llama_vocab_is_eog(vocabulary, token)
        )
        # Reused, because faulting in fresh pages costs more than the export itself.
        self._export_buffer = np.empty(0, np.uint8)

    def close(self) -> None:
        llama_cpp.llama_batch_ext_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def forward(self, chunks: Sequence[Chunk]) -> list[Logits]:
        logits: dict[int, Logits] = {}
        for call in self._split_calls(chunks):
            # The next call overwrites llama.cpp's output buffer.
            logits = {key: row if row.flags.owndata else row.copy() for key, row in logits.items()}
            logits.update(self._process(call))
        return [logits[chunk.sequence_id] for chunk in chunks if chunk.wants_logits]

    def forward_each(self, chunk: Chunk) -> Iterator[Logits]:
        for call in scoring_calls(chunk):
            self._process(call, all_logits=True)
            yield from map(self._logits, range(len(call[0].tokens)))

    def grammar_tokenizer(self) -> LLTokenizer:
        return grammar_tokenizer(Vocabulary(self._path))

    def _process(self, chunks: Sequence[Chunk], *, all_logits: bool = False) -> dict[int, Logits]:
        batch, position = self._batch, llama_cpp.llama_pos()
        position_pointer = ctypes.pointer(position)
        outputs: dict[int, int] = {}
        llama_cpp.llama_batch_ext_clear(batch)
        for chunk in chunks:
            for position.value, token in enumerate(chunk.tokens, chunk.start):
                index = llama_cpp.llama_batch_ext_add_token(batch, chunk.sequence_id, token)
                if index < 0:
                    raise EngineError(f"llama.cpp refused a token with code {index}")
                llama_cpp.llama_batch_ext_set_pos(batch, index, position_pointer)
                if all_logits:
                    llama_cpp.llama_batch_ext_set_output_logits(batch, index, True)
            if chunk.wants_logits:
                llama_cpp.llama_batch_ext_set_output_logits(batch, index, True)
                outputs[chunk.sequence_id] = index
        code = llama_cpp.llama_process(self._context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch)
        if code == 1:
            raise EngineError("llama.cpp's KV cache is full, though the ledger had room")
        if code != 0:
            raise EngineError(f"llama.cpp failed with code {code}: {library.last_error()}")
        return {sequence_id: self._logits(index) for sequence_id, index in outputs.items()}

    def _logits(self, index: int) -> Logits:
        row = llama_cpp.llama_get_logits_ith(self._context, index)
        return np.ctypeslib.as_array(row, (self._vocabulary_size,))

    def length(self, sequence_id: int) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, sequence_id)) + 1

    def share(self, source_id: int, target_id: int, end: int) -> None:
        # llama.cpp would abort the process on a private cache, and merge or cut short without a word.
        if not self.layout.shared or self.length(target_id) or end > self.length(source_id):
            raise EngineError(f"sequence {target_id} cannot share {end} cells of {source_id}")
        llama_cpp.llama_memory_seq_cp(self._memory, source_id, target_id, 0, end)

    def trim(self, sequence_id: int, start: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence_id, start, -1):
            raise EngineError(f"llama.cpp cannot cut sequence {sequence_id} at position {start}")

    def export_range(self, sequence_id: int, start: int, end: int) -> Bytes:
        if (start, end) == (0, self.length(sequence_id)):
            return self._export(sequence_id)
        if not self.layout.shared:
            raise EngineError("a private sequence moves only whole")
        # llama.cpp exports whole sequences, so the range's cells are lent to a scratch one.
        llama_cpp.llama_memory_seq_cp(self._memory, sequence_id, _SCRATCH_ID, start, end)
        data = self._export(_SCRATCH_ID)
        self.trim(_SCRATCH_ID, 0)
        return data

    def _export(self, sequence_id: int) -> Bytes:
        size = llama_cpp.llama_state_seq_get_size(self._context, sequence_id)
        if size > self._export_buffer.size:
            self._export_buffer = np.empty(size, np.uint8)
        pointer = self._export_buffer.ctypes.data_as(_BYTE_POINTER)
        if llama_cpp.llama_state_seq_get_data(self._context, pointer, size, sequence_id) != size:
            raise EngineError(f"cannot export KV: {library.last_error()}")
        return self._export_buffer.data[:size]

    def import_range(self, sequence_id: int, start: int, end: int, data: Bytes) -> bool:
        if not self.length(sequence_id) == start < end or (start > 0 and not self.layout.shared):
            return False
        # An import clears its destination, so a later range lands in the scratch sequence first.
        landing_id = sequence_id if start == 0 else _SCRATCH_ID
        array = np.frombuffer(data, np.uint8)
        pointer = array.ctypes.data_as(_BYTE_POINTER)
        imported = (
            llama_cpp.llama_state_seq_set_data(self._context, pointer, array.size, landing_id) == array.size
            and llama_cpp.llama_memory_seq_pos_min(self._memory, landing_id) == start
            and self.length(landing_id) == end
        )
        if imported and landing_id != sequence_id:
            llama_cpp.llama_memory_seq_cp(self._memory, landing_id, sequence_id, start, end)
        if not imported or landing_id != sequence_id:
            self.trim(landing_id, 0)
        return imported
