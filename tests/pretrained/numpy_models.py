"""The forward passes of four models in float32 NumPy, which record what each attention layer gets."""

import collections
import functools
import itertools
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (NumPy then knows bfloat16.)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from scipy.special import erf
from tokenizers import Tokenizer

HEAD_DIM = 64


class AttentionCall(NamedTuple):
    arrays: dict[str, np.ndarray]  # As `jax_fmha.attention` names and shapes them.
    peaks: np.ndarray  # Each head's largest visible score, by magnitude.


class Model:
    def __init__(self):
        stored = load_file(hf_hub_download(self.NAME, "model.safetensors"))
        self.weights = {name: x.astype(np.float32, copy=False) for name, x in stored.items()}
        self.calls = collections.defaultdict(list)  # By kind of attention, then by layer.

    @functools.cached_property
    def tokenizer(self):
        return Tokenizer.from_file(hf_hub_download(self.NAME, "tokenizer.json"))

    def attend(self, kind, operands, scale, is_causal=False, bias=None, mask=None):
        query, key, value = (x.reshape(*x.shape[:2], -1, HEAD_DIM) for x in operands)
        scores = query.transpose(0, 2, 1, 3) @ key.transpose(0, 2, 3, 1) * scale + (
            0 if bias is None else bias
        )
        visible = np.tri(*scores.shape[2:], dtype=bool) if is_causal else True if mask is None else mask
        arrays = {"query": query, "key": key, "value": value, "bias": bias, "mask": mask}
        peaks = np.where(visible, abs(scores), 0).max(axis=(0, 2, 3))
        self.calls[kind].append(
            AttentionCall({name: x for name, x in arrays.items() if x is not None}, peaks)
        )
        weights = np.exp(log_softmax(np.where(visible, scores, -np.inf)))
        return (weights @ value.swapaxes(1, 2)).swapaxes(1, 2).reshape(*query.shape[:2], -1)


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def _standardized(x, epsilon):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)


class GPT2(Model):
    NAME = "openai-community/gpt2"
    LAYERS = 12

    def _norm(self, name, x):
        return _standardized(x, 1e-5) * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _linear(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def logits(self, ids):
        x = self.weights["wte.weight"][ids] + self.weights["wpe.weight"][: ids.shape[1]]
        for layer in (f"h.{index}" for index in range(self.LAYERS)):
            operands = np.split(self._linear(f"{layer}.attn.c_attn", self._norm(f"{layer}.ln_1", x)), 3, -1)
            x += self._linear(
                f"{layer}.attn.c_proj", self.attend("gpt2", operands, HEAD_DIM**-0.5, is_causal=True)
            )
            up = self._linear(f"{layer}.mlp.c_fc", self._norm(f"{layer}.ln_2", x))
            gelu = up / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (up + 0.044715 * up**3)))
            x += self._linear(f"{layer}.mlp.c_proj", gelu)
        return self._norm("ln_f", x) @ self.weights["wte.weight"].T


def _bucket(distance, buckets):
    """Half of the buckets hold one distance each, and the others grow geometrically up to 128."""
    near = buckets // 2
    far = near + np.log2(np.maximum(distance, near) / near) / np.log2(128 / near) * near
    return np.where(distance < near, distance, np.minimum(far.astype(int), buckets - 1))


class T5(Model):
    NAME = "google-t5/t5-small"
    LAYERS = 6
    PADDING = 0  # It also starts the decoder.

    def _norm(self, name, x):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6) * self.weights[f"{name}.weight"]

    def _linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def _position_bias(self, stack, length):
        ahead = np.arange(length) - np.arange(length)[:, None]
        buckets = (
            _bucket(abs(ahead), 16) + 16 * (ahead > 0)
            if stack == "encoder"
            else _bucket(np.maximum(-ahead, 0), 32)
        )
        table = self.weights[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        return table[buckets].transpose(2, 0, 1)[None]

    def _attention(self, kind, layer, x, memory=None, **options):
        x = self._norm(f"{layer}.layer_norm", x)
        name, memory = (
            (f"{layer}.SelfAttention", x) if memory is None else (f"{layer}.EncDecAttention", memory)
        )
        operands = map(self._linear, (f"{name}.{part}" for part in "qkv"), (x, memory, memory))
        return self._linear(f"{name}.o", self.attend(kind, operands, scale=1, **options))

    def _feed_forward(self, layer, x):
        up = self._linear(f"{layer}.DenseReluDense.wi", self._norm(f"{layer}.layer_norm", x))
        return self._linear(f"{layer}.DenseReluDense.wo", np.maximum(up, 0))

    def encode_padded(self, texts):
        rows = (self.tokenizer.encode(text).ids for text in texts)
        return np.array(list(itertools.zip_longest(*rows, fillvalue=self.PADDING))).T

    def logits(self, source, target):
        """Of each token of `target`, given those before it."""
        embeddings, mask = self.weights["shared.weight"], (source != self.PADDING)[:, None, None, :]
        x, bias = embeddings[source], self._position_bias("encoder", source.shape[1])
        for block in (f"encoder.block.{index}.layer" for index in range(self.LAYERS)):
            x += self._attention("t5_encoder", f"{block}.0", x, bias=bias, mask=mask)
            x += self._feed_forward(f"{block}.1", x)
        memory = self._norm("encoder.final_layer_norm", x)

        x = embeddings[np.pad(target[:, :-1], ((0, 0), (1, 0)), constant_values=self.PADDING)]
        bias = self._position_bias("decoder", target.shape[1])
        for block in (f"decoder.block.{index}.layer" for index in range(self.LAYERS)):
            x += self._attention("t5_decoder", f"{block}.0", x, bias=bias, is_causal=True)
            x += self._attention("t5_cross", f"{block}.1", x, memory, mask=mask)
            x += self._feed_forward(f"{block}.2", x)
        return self._norm("decoder.final_layer_norm", x) * x.shape[-1] ** -0.5 @ embeddings.T


class SmolLM2(Model):
    NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
    LAYERS, GROUP = 30, 3

    def _norm(self, name, x):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5) * self.weights[f"{name}.weight"]

    def _linear(self, name, x):
        return x @ self.weights[f"{name}_proj.weight"].T

    def _attention(self, name, x):
        angles = np.arange(x.shape[1])[:, None, None] * 1e5 ** -np.linspace(0, 1, HEAD_DIM // 2, False)
        cos, sin = np.float32(np.cos(angles)), np.float32(np.sin(angles))

        def rotated(x):
            low, high = np.split(x, 2, -1)
            return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

        query, key, value = (
            self._linear(f"{name}.{y}", x).reshape(*x.shape[:2], -1, HEAD_DIM) for y in "qkv"
        )
        operands = rotated(query), rotated(key).repeat(self.GROUP, 2), value.repeat(self.GROUP, 2)
        return self._linear(f"{name}.o", self.attend("smollm", operands, HEAD_DIM**-0.5, is_causal=True))

    def logits(self, ids):
        embeddings = self.weights["model.embed_tokens.weight"]
        x = embeddings[ids]
        for layer in (f"model.layers.{index}" for index in range(self.LAYERS)):
            x += self._attention(f"{layer}.self_attn", self._norm(f"{layer}.input_layernorm", x))
            normed = self._norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self._linear(f"{layer}.mlp.{part}", normed) for part in ("gate", "up"))
            x += self._linear(f"{layer}.mlp.down", gate / 2 * (1 + np.tanh(gate / 2)) * up)
        return self._norm("model.norm", x) @ embeddings.T


class ViT(Model):
    NAME = "google/vit-base-patch16-224"
    LAYERS, SIDE, PATCH = 12, 224, 16

    def _norm(self, name, x):
        return _standardized(x, 1e-12) * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _linear(self, name, x):
        weight = self.weights[f"{name}.weight"]
        return x @ weight.reshape(len(weight), -1).T + self.weights[f"{name}.bias"]

    def logits(self, images):
        """They are [batch, row, column, channel], from -1 to 1."""
        count = self.SIDE // self.PATCH
        patches = images.reshape(-1, count, self.PATCH, count, self.PATCH, 3).transpose(0, 1, 3, 5, 2, 4)
        x = self._linear(
            "vit.embeddings.patch_embeddings.projection", patches.reshape(len(images), count**2, -1)
        )
        x = np.concatenate([self.weights["vit.embeddings.cls_token"].repeat(len(x), 0), x], 1)
        x += self.weights["vit.embeddings.position_embeddings"]
        for layer in (f"vit.encoder.layer.{index}" for index in range(self.LAYERS)):
            normed = self._norm(f"{layer}.layernorm_before", x)
            operands = (
                self._linear(f"{layer}.attention.attention.{y}", normed) for y in ("query", "key", "value")
            )
            x += self._linear(f"{layer}.attention.output.dense", self.attend("vit", operands, HEAD_DIM**-0.5))
            up = self._linear(f"{layer}.intermediate.dense", self._norm(f"{layer}.layernorm_after", x))
            x += self._linear(f"{layer}.output.dense", up / 2 * (1 + erf(up * 0.5**0.5)))
        return self._linear("classifier", self._norm("vit.layernorm", x[:, 0]))
