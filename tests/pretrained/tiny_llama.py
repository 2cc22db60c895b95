"""Writes tiny Llama and Qwen3 checkpoints with seeded weights, as Hugging Face folders. It needs no JAX."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BEGIN, END = 256, 257  # Every other token is a byte.
TOKENS = np.random.RandomState(0).randint(258, size=(2, 12))
CHAT_TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
    {% if not message.content %}{{ raise_exception("a message is empty") }}{% endif %}
{{ message.role }}: {{ message.content + eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}
"""

_SIZES = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 258,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "bos_token_id": BEGIN,
    "eos_token_id": END,
}
# Of a head's 8 frequencies, this keeps one, blends two and slows five.
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_QWEN3 = _SIZES | {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 0.01,
    "rope_theta": 200.0,
}
_QWEN3_MOE = _QWEN3 | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "moe_intermediate_size": 64,
    "num_experts_per_tok": 3,
}
CONFIGS = {
    "tied": _SIZES | {"tie_word_embeddings": True},
    "every-option": _SIZES
    | {
        "num_key_value_heads": 2,
        "head_dim": 16,
        "attention_bias": True,
        "mlp_bias": True,
        "rms_norm_eps": 0.01,
        "rope_theta": 200.0,
        "rope_scaling": _LLAMA3,
    },
    "rope-parameters": _SIZES | {"rope_parameters": _LLAMA3 | {"rope_theta": 50.0}, "mlp_bias": True},
    "qwen3": _QWEN3 | {"tie_word_embeddings": True, "attention_bias": True},
    "moe": _QWEN3_MOE | {"num_experts": 8, "norm_topk_prob": True},
    # As transformers 5 names the count. Only layer 1 has experts, and they are stored stacked.
    "stacked-experts": _QWEN3_MOE
    | {"num_local_experts": 5, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
}


def seeded_tensors(config):
    generator = np.random.RandomState(0)  # Its stream never changes, unlike `default_rng`'s.
    width, mlp_width, heads = (config[x] for x in ("hidden_size", "intermediate_size", "num_attention_heads"))
    head_dim = config.get("head_dim", width // heads)
    queries, keys = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim
    tensors = {}

    def linear(name, outputs, inputs, has_bias=False):
        tensors[f"{name}.weight"] = generator.normal(0, inputs**-0.5, (outputs, inputs))
        if has_bias:
            tensors[f"{name}.bias"] = generator.normal(0, 0.3, outputs)

    def mlp(name, inner):
        for part, shape in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
            linear(f"{name}.{part}_proj", *shape, config.get("mlp_bias"))

    linear("model.embed_tokens", config["vocab_size"], width)
    norms = {"model.norm": width}
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
        for name, shape in attention.items():
            linear(f"{layer}.self_attn.{name}_proj", *shape, config.get("attention_bias"))
        if "num_experts" in config:
            linear(f"{layer}.mlp.gate", config["num_experts"], width)
            for expert in range(config["num_experts"]):
                mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
        elif "num_local_experts" in config and index == 1:
            count, inner = config["num_local_experts"], config["moe_intermediate_size"]
            linear(f"{layer}.mlp.gate", count, width)
            for name, shape in {"gate_up": (count, 2 * inner, width), "down": (count, width, inner)}.items():
                tensors[f"{layer}.mlp.experts.{name}_proj"] = generator.normal(0, shape[-1] ** -0.5, shape)
        else:
            mlp(f"{layer}.mlp", mlp_width)
        norms |= {f"{layer}.input_layernorm": width, f"{layer}.post_attention_layernorm": width}
        if config["model_type"] != "llama":
            norms |= {f"{layer}.self_attn.q_norm": head_dim, f"{layer}.self_attn.k_norm": head_dim}
    tensors.update({f"{name}.weight": generator.uniform(0.5, 1.5, size) for name, size in norms.items()})
    if not config.get("tie_word_embeddings"):
        linear("lm_head", config["vocab_size"], width)
    return {name: x.astype(np.float16) for name, x in tensors.items()}


def _byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BEGIN)])
    return tokenizer


def write(folder, name, tensors=None, **changes):
    """The tied model is one file. The others are two shards, which split each layer between them."""
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIGS[name] | changes
    tensors = tensors or seeded_tensors(config)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    files = {"config.json": config, "tokenizer_config.json": settings}
    places = dict.fromkeys(tensors, "model.safetensors")
    if name != "tied":
        places = {key: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, key in enumerate(tensors)}
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
    for shard in set(places.values()):
        save_file({key: x for key, x in tensors.items() if places[key] == shard}, folder / shard)
    for file, entries in files.items():
        (folder / file).write_text(json.dumps(entries, indent=1))
    _byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder
