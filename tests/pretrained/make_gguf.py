"""Converts a Hugging Face folder to GGUF, by llama.cpp's conventions and with its `gguf` package.

`python -m tests.pretrained.make_gguf FOLDER FILE` writes SmolLM2 in float16, for `llama-quantize`.
"""

import json
import re
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  It lets NumPy read bfloat16.
import numpy as np
from safetensors.numpy import load_file

F16, F32 = gguf.GGMLQuantizationType.F16, gguf.GGMLQuantizationType.F32
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}


def _add_sizes(writer, config, head_dim):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if config["model_type"] == "qwen3_moe":
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def _add_tokenizer(writer, folder, pre):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    ids = tokenizer["model"]["vocab"] | {x["content"]: x["id"] for x in tokenizer["added_tokens"]}
    tokens, kinds = sorted(ids, key=ids.get), [gguf.TokenType.NORMAL] * len(ids)
    for x in tokenizer["added_tokens"]:
        kinds[x["id"]] = gguf.TokenType.CONTROL if x["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_add_bos_token(tokenizer["post_processor"] is not None)
    writer.add_chat_template(settings["chat_template"])


def _rope_divisors(config, head_dim):
    scaling = config["rope_scaling"]
    wavelengths = 2 * np.pi * config["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    kept = np.clip((scaling["original_max_position_embeddings"] / wavelengths - low) / (high - low), 0, 1)
    return np.float32(1 / (kept + (1 - kept) / scaling["factor"]))


def convert(folder, path, type_of=lambda name: F16, pre="smollm", edit=lambda writer: None):
    """`type_of` gives a matrix's type by its GGUF name. Returns the tensors as the file rounds them."""
    config = json.loads((folder / "config.json").read_bytes())
    head_dim = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    architecture = ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _add_sizes(writer, config, head_dim)
    _add_tokenizer(writer, folder, pre)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{type_of('blk.0.attn_q.weight').name}"])
    if config.get("rope_scaling"):
        writer.add_tensor("rope_freqs.weight", _rope_divisors(config, head_dim))

    tensors = {key: x for file in sorted(folder.glob("*.safetensors")) for key, x in load_file(file).items()}
    stacks, rounded = {}, {}
    for key in sorted(tensors, key=lambda x: (len(x), x)):
        stacks.setdefault(re.sub(r"experts\.\d+", "experts", key), []).append(key)
    for stack, keys in stacks.items():
        name = names.get_name(stack, try_suffixes=(".weight", ".bias"))
        kind = F32 if tensors[keys[0]].ndim == 1 or "ffn_gate_inp" in name else type_of(name)
        rows = [gguf.quantize(np.float32(tensors[key]), kind) for key in keys]
        rounded.update({key: gguf.dequantize(x, kind) for key, x in zip(keys, rows, strict=True)})
        data = np.stack(rows) if "_exps" in name else rows[0]
        if config["model_type"] == "llama" and re.search(r"attn_[qk]\.", name):
            data = data[np.arange(len(data)).reshape(-1, 2, head_dim // 2).swapaxes(1, 2).ravel()]
        writer.add_tensor(name, data, raw_dtype=kind)

    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return rounded


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:]))
