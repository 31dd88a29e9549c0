import json

import gguf
import numpy as np
import pytest

from cluster.models import pull
from tests.cluster.models.checkpoints import (
    BPE,
    END_OF_TURN,
    EOS,
    added_token,
    make_weights,
    post_processor,
    write_checkpoint,
)
from workers.model import ModelError

WEIGHTS = make_weights()


def metadata(folder, key):
    field = gguf.GGUFReader(pull(str(folder))).get_field(key)
    return field and field.contents()


@pytest.mark.parametrize("storage", [{"dtype": "F16"}, {"dtype": "F32"}, {"shards": 3}])
def test_storage_does_not_change_the_result(tmp_path, storage):
    plain = pull(str(write_checkpoint(tmp_path / "plain")))
    other = pull(str(write_checkpoint(tmp_path / "other", **storage)))
    assert plain != other
    assert plain.read_bytes() == other.read_bytes()


def test_redundant_tensors_are_dropped(tmp_path):
    tied = {"tie_word_embeddings": True}
    extras = {
        "lm_head.weight": WEIGHTS["model.embed_tokens.weight"],
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4),
    }
    plain = pull(str(write_checkpoint(tmp_path / "plain", config=tied)))
    other = pull(str(write_checkpoint(tmp_path / "other", config=tied, weights=WEIGHTS | extras)))
    assert plain.read_bytes() == other.read_bytes()


def test_matrices_are_q8_0_where_their_rows_allow(tmp_path):
    tensors = gguf.GGUFReader(pull(str(write_checkpoint(tmp_path / "tiny")))).tensors
    types = {tensor.name: tensor.tensor_type.name for tensor in tensors}
    assert types["token_embd.weight"] == types["output.weight"] == types["blk.1.attn_q.weight"] == "Q8_0"
    assert types["blk.1.ffn_down.weight"] == "F16"
    assert types["output_norm.weight"] == "F32"


def test_every_declared_end_token_is_kept(tmp_path):
    folder = write_checkpoint(tmp_path / "tiny")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END_OF_TURN, EOS]}))
    assert metadata(folder, "tokenizer.ggml.eos_token_id") == EOS
    assert metadata(folder, "tokenizer.ggml.eot_token_id") == END_OF_TURN


def test_the_chat_template_is_found_in_each_of_its_places(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    folder = write_checkpoint(tmp_path / "tiny", settings={"chat_template": named})
    assert metadata(folder, "tokenizer.chat_template") == "listed"
    (folder / "chat_template.jinja").write_text("in a file")
    assert metadata(folder, "tokenizer.chat_template") == "in a file"
    base = write_checkpoint(tmp_path / "base", settings={"chat_template": None})
    assert metadata(base, "tokenizer.chat_template") is None


def test_json_saved_with_a_byte_order_mark_is_read(tmp_path):
    config = write_checkpoint(tmp_path / "tiny") / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert metadata(config.parent, "llama.block_count") == 2


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"config": {"architectures": ["GPT2LMHeadModel"], "hidden_size": None}}, "is GPT2LMHeadModel"),
        ({"config": {"architectures": None}}, "architecture is not named"),
        ({"config": {"hidden_size": "large"}}, "hidden_size in .*config.json"),
        ({"config": {"hidden_act": "gelu"}}, "activation gelu"),
        ({"config": {"attention_bias": True}}, "attention_bias"),
        ({"config": {"rope_interleaved": True}}, "rope_interleaved"),
        ({"config": {"rope_parameters": {"partial_rotary_factor": 0.5}}}, "partial_rotary_factor"),
        ({"config": {"quantization_config": {"quant_method": "awq"}}}, "already quantized"),
        ({"config": {"auto_map": {"AutoModelForCausalLM": "own.Model"}}}, "auto_map"),
        ({"config": {"rope_scaling": {"rope_type": "yarn", "factor": 4}}}, "rope scaling is yarn"),
        ({"config": {"rope_scaling": {"type": "dynamic", "factor": 4}}}, "rope scaling is dynamic"),
        ({"config": {"rope_scaling": {"rope_type": "llama3", "factor": 4}}}, "lacks low_freq_factor"),
        ({"config": {"rope_scaling": {"factor": 4}}}, "factor but no rope_type"),
        ({"config": {"num_key_value_heads": 4}}, r"k_proj.weight has the shape \(16, 64\)"),
        ({"config": {"num_hidden_layers": 3}}, "lacks the tensor model.layers.2"),
        ({"config": {"num_hidden_layers": 1}}, "model.layers.1.* has no place"),
        ({"config": {"vocab_size": 200}}, "vocab_size is 200"),
        ({"config": {"eos_token_id": [1, 2, 3, 4]}}, "one to three"),
        ({"config": {"tie_word_embeddings": True}, "weights": WEIGHTS}, "is not the embedding"),
        ({"dtype": "I8"}, "stored as I8"),
        ({"tokenizer": {"model": BPE | {"byte_fallback": True}}}, "SentencePiece"),
        ({"tokenizer": {"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}}, "Unigram"),
        ({"tokenizer": {"model": BPE | {"ignore_merges": True}}}, "splits text"),
        ({"tokenizer": {"model": BPE | {"end_of_word_suffix": "</w>"}}}, "affixes"),
        ({"tokenizer": {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}}, "splits text"),
        ({"tokenizer": {"normalizer": {"type": "NFC"}}}, "normalizer"),
        ({"tokenizer": {"post_processor": post_processor("<s>", "A", "<e>")}}, "more to a text"),
        ({"tokenizer": {"added_tokens": [added_token(EOS, "<e>") | {"rstrip": True}]}}, "text around it"),
        ({"settings": {"bos_token": None, "chat_template": "{{ bos_token }}"}}, "uses bos_token"),
        ({"settings": {"eos_token": "<end>"}}, "'<end>', which is not in its vocabulary"),
    ],
)
def test_what_is_not_understood_is_refused_with_a_way_out(tmp_path, cache_folder, changes, reason):
    with pytest.raises(ModelError, match=f"{reason}.*Use a GGUF build"):
        pull(str(write_checkpoint(tmp_path / "tiny", **changes)))
    assert not list(cache_folder.rglob("*.gguf"))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", lambda data: data[:-9], "config.json is damaged"),
        ("config.json", lambda data: data.decode().encode("utf-16"), "config.json is not UTF-8"),
        ("tokenizer.json", None, "tokenizer.json is missing"),
        ("model-00002-of-00002.safetensors", None, "00002-of-00002.safetensors is missing"),
        ("model-00002-of-00002.safetensors", lambda data: data[:-1], "cut short"),
        ("model-00002-of-00002.safetensors", lambda data: b"", "not a safetensors file"),
        ("model-00002-of-00002.safetensors", lambda data: b"version https://", "git lfs pull"),
        ("model-00002-of-00002.safetensors", lambda data: data[:-2] + b"\xff\xff", "NaN"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_leaves_no_file(tmp_path, cache_folder, file, damage, message):
    path = write_checkpoint(tmp_path / "tiny", shards=2) / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(ModelError, match=message):
        pull(str(path.parent))
    assert {entry.suffix for entry in cache_folder.glob("*/*")} <= {".lock"}
