import gguf
import numpy as np
import pytest

from workers.engine.llama import LlamaEngine
from workers.model import ModelInfo
from workers.settings import EngineSettings

_LAYERS, _HEADS, _HEAD_SIZE, _VOCABULARY_SIZE = 2, 3, 64, 64


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Random Q8_0 weights with the default model's head size: the same kernels, in far less time."""
    path = tmp_path_factory.mktemp("tiny") / "tiny.gguf"
    width = _HEADS * _HEAD_SIZE
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(_LAYERS)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(_VOCABULARY_SIZE)
    writer.add_tokenizer_model("none")
    matrix_rows = {"token_embd": _VOCABULARY_SIZE, "output": _VOCABULARY_SIZE}
    norms = ["output_norm"]
    for layer in range(_LAYERS):
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            matrix_rows[f"blk.{layer}.{name}"] = _HEAD_SIZE if name in ("attn_k", "attn_v") else width
    random, q8_0 = np.random.default_rng(0), gguf.GGMLQuantizationType.Q8_0
    for name, rows in matrix_rows.items():
        weights = random.normal(0, 0.1, (rows, width)).astype(np.float32)
        writer.add_tensor(f"{name}.weight", gguf.quantize(weights, q8_0), raw_dtype=q8_0)
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return ModelInfo(path, "llama", 2048, _LAYERS * _HEAD_SIZE * 4, path.stat().st_size, "tiny")


@pytest.fixture
def open_engine(tiny_model):
    engines = []

    def open_engine(
        model=tiny_model, *, deterministic=False, kv_type="f16", kv_tokens=256, slots=4, threads=1, **options
    ):
        settings = EngineSettings(deterministic=deterministic, kv_type=kv_type)
        engines.append(
            LlamaEngine(model, settings, kv_tokens=kv_tokens, slots=slots, threads=threads, **options)
        )
        return engines[-1]

    yield open_engine
    for engine in engines:
        engine.close()
