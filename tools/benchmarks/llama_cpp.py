"""llama.cpp's decoding speed on a model of the shape of SmolVLM's decoder.

The weights are random and there is no vocabulary, so only the speed is comparable, not the text.
"""

from __future__ import annotations

import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np


def layer_shapes(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """[out, in] of the matrices of one decoder layer, by their GGUF names."""
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    queries, keys = (
        config[name] * config["head_dim"] for name in ("num_attention_heads", "num_key_value_heads")
    )
    return {
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
        "ffn_gate": (wide, hidden),
        "ffn_up": (wide, hidden),
        "ffn_down": (hidden, wide),
    }


def write_model(path: Path, config: dict[str, Any], kind: str) -> Path:
    """`kind` is the GGUF type of the matrices, such as BF16 or Q8_0."""
    import gguf

    hidden, layers = config["hidden_size"], range(config["num_hidden_layers"])
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(len(layers))
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    for name in ("output_norm", *(f"blk.{i}.{part}_norm" for i in layers for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}.weight", np.ones(hidden, "float32"))
    copies = [(["token_embd", "output"], (config["vocab_size"], hidden))]
    copies += [([f"blk.{i}.{name}" for i in layers], shape) for name, shape in layer_shapes(config).items()]
    random, stored_as = np.random.default_rng(0), gguf.GGMLQuantizationType[kind]
    for names, shape in copies:
        stored = gguf.quantize(random.standard_normal(shape, "float32") * 0.02, stored_as)
        for name in names:
            writer.add_tensor(f"{name}.weight", stored, raw_dtype=stored_as)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tokens_per_second(model: Path, threads: int, prompt_tokens: int, new_tokens: int) -> float:
    """The better of its two attention implementations, after a prompt of this length."""
    options = {"-m": model, "-t": threads, "-d": prompt_tokens, "-p": 0, "-n": new_tokens, "-fa": "0,1"}
    command = ["llama-bench", "-r", "1", "-o", "json", *(str(x) for pair in options.items() for x in pair)]
    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return float(max(result["avg_ts"] for result in results))
