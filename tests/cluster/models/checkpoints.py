"""Tiny Llama checkpoints with seeded weights, written without the code under test."""

import json
import struct

import numpy as np

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 80,  # Not a multiple of 32, so one tensor a layer cannot be Q8_0.
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,  # Not hidden_size / num_attention_heads.
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "tie_word_embeddings": False,
}

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
CONFIG_VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3 rope": {"rope_scaling": _LLAMA3_ROPE},
    "llama3 rope_parameters": {"rope_parameters": _LLAMA3_ROPE | {"rope_theta": 30.0}},
}

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_MERGES = [("1", "2"), ("12", "3"), ("123", "4"), ("Ġ", "1234"), ("'", "S"), ("Ċ", "Ċ"), ("!", "ĊĊ")]
# No merge leads to "word": only a tokenizer with ignore_merges finds it.
_WORDS = [*map(chr, _PRINTABLE), *map(chr, range(256, 324)), *map("".join, _MERGES), "word"]
BOS, EOS, END_OF_TURN, THINK = range(len(_WORDS), len(_WORDS) + 4)


def _byte_level(use_regex):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def post_processor(*parts):
    """One that adds the given special tokens around "A", the text."""
    single = [{"Sequence" if part == "A" else "SpecialToken": {"id": part, "type_id": 0}} for part in parts]
    special = {
        text: {"id": text, "ids": [id_], "tokens": [text]} for text, id_ in [("<s>", BOS), ("<e>", EOS)]
    }
    template = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}
    return {"type": "Sequence", "processors": [_byte_level(True), template]}


def added_token(id_, content, special=True):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": id_, "content": content, "special": special, **flags}


BPE = {"type": "BPE", "vocab": {word: id_ for id_, word in enumerate(_WORDS)}, "merges": _MERGES}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [
        added_token(BOS, "<s>"),
        added_token(EOS, "<e>"),
        added_token(END_OF_TURN, "<turn>"),
        added_token(THINK, "<think>", special=False),
    ],
    "pre_tokenizer": _byte_level(True),
    "decoder": _byte_level(True),
    "model": BPE,
}
_LLAMA3_SPLIT = {
    "type": "Split",
    "pattern": {
        "Regex": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
        r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    },
    "behavior": "Isolated",
    "invert": False,
}
TOKENIZER_VARIANTS = {
    "gpt-2": {},
    "smollm": {
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Digits", "individual_digits": True}, _byte_level(True)],
        }
    },
    "llama 3": {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [_LLAMA3_SPLIT, _byte_level(False)]},
        "post_processor": post_processor("<s>", "A"),
        "model": BPE | {"ignore_merges": True},
    },
}
SETTINGS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "bos_token": "<s>",
    "eos_token": "<e>",
    "chat_template": "{{ messages }}",
}


def make_weights(tied=False, seed=0):
    """Multiples of 1/128 below 1, which BF16, F16 and F32 all hold exactly."""
    shapes = {"model.embed_tokens": (288, 64), "model.norm": (64,)}
    for layer in range(2):
        for name, shape in {
            "input_layernorm": (64,),
            "self_attn.q_proj": (32, 64),
            "self_attn.k_proj": (16, 64),
            "self_attn.v_proj": (16, 64),
            "self_attn.o_proj": (64, 32),
            "post_attention_layernorm": (64,),
            "mlp.gate_proj": (80, 64),
            "mlp.up_proj": (80, 64),
            "mlp.down_proj": (64, 80),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    if not tied:
        shapes["lm_head"] = (288, 64)
    # Unlike numpy's Generator, RandomState promises the same stream in every release.
    random = np.random.RandomState(seed)
    return {
        f"{name}.weight": random.randint(*((-40, 41) if len(shape) == 2 else (80, 128)), shape) / 128
        for name, shape in shapes.items()
    }


def write_safetensors(path, weights, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        if dtype == "BF16":
            raw = values.astype("<f4").view("<u2")[..., 1::2].tobytes()
        else:
            raw = values.astype({"F16": "<f2", "F32": "<f4", "I8": "i1"}[dtype]).tobytes()
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data + raw)]}
        data += raw
    encoded = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)


def write_checkpoint(folder, *, config=(), tokenizer=(), settings=(), weights=None, dtype="BF16", shards=1):
    """`config`, `tokenizer` and `settings` override top-level keys of the three JSON files."""
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | dict(config)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER | dict(tokenizer)))
    (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS | dict(settings)))
    weights = weights or make_weights(tied=config["tie_word_embeddings"])
    if shards == 1:
        write_safetensors(folder / "model.safetensors", weights, dtype)
        return folder
    files = {name: f"model-{n % shards + 1:05}-of-{shards:05}.safetensors" for n, name in enumerate(weights)}
    for file in set(files.values()):
        write_safetensors(folder / file, {n: w for n, w in weights.items() if files[n] == file}, dtype)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder
