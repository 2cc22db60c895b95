"""Rebuilds a byte-level BPE tokenizer from a GGUF file's metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from examples.llama.tokenizer import Tokenizer

# The file only names its pre-tokenizer, which cuts a text into the words that BPE then encodes.
_LLAMA_3, _QWEN, _SMOLLM = "llama-bpe", "qwen2", "smollm"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
_DIGITS = {_LLAMA_3: r"\p{N}{1,3}", _QWEN: r"\p{N}"}
# A file names one end token, where generation_config.json lists several.
_STOP_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")


def _pre_tokenizer(name: str) -> pre_tokenizers.PreTokenizer:
    split: pre_tokenizers.PreTokenizer
    if name == _SMOLLM:
        split = pre_tokenizers.Digits(individual_digits=True)
    else:
        split = pre_tokenizers.Split(tokenizers.Regex(_WORDS.replace("DIGITS", _DIGITS[name])), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name == _SMOLLM)
    return pre_tokenizers.Sequence([split, as_bytes])


def _tokenizer(fields: Mapping[str, Any], chat_template: str | None, vocabulary: int) -> Tokenizer:
    pre, tokens = fields["pre"], fields["tokens"]
    ids = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in fields["merges"]]
    codec = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=pre == _LLAMA_3))
    codec.pre_tokenizer, codec.decoder = _pre_tokenizer(pre), decoders.ByteLevel()
    if pre == _QWEN:
        codec.normalizer = normalizers.NFC()
    codec.add_tokens(
        [
            AddedToken(token, special=kind == TokenType.CONTROL, normalized=False)
            for token, kind in zip(tokens, fields["token_type"], strict=True)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    special = {
        f"{x}_token": tokens[fields[f"{x}_token_id"]] for x in ("bos", "eos") if f"{x}_token_id" in fields
    }
    if fields.get("add_bos_token", pre == _LLAMA_3):
        begin = {"id": "bos", "ids": [fields["bos_token_id"]], "tokens": [special["bos_token"]]}
        codec.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[begin])
    stops = {fields.get(f"{x}_token_id") for x in ("eos", "eot", "eom")} | set(map(ids.get, _STOP_TOKENS))
    return Tokenizer(codec, vocabulary, chat_template, special, {x for x in stops if x is not None})


def from_metadata(path: Path, metadata: Mapping[str, Any], vocabulary: int) -> Tokenizer:
    fields = {key.removeprefix("tokenizer.ggml."): x for key, x in metadata.items()}
    remedy = "give --tokenizer the original model's folder, or its name on the hub"
    if fields.get("model") != "gpt2" or fields.get("pre") not in (_LLAMA_3, _QWEN, _SMOLLM):
        raise ValueError(
            f"{path}: the tokenizer must be 'gpt2' with the pre-tokenizer {_LLAMA_3!r}, {_QWEN!r} or "
            f"{_SMOLLM!r}, but is {fields.get('model')!r} with {fields.get('pre')!r}; {remedy}"
        )
    try:
        return _tokenizer(fields, metadata.get("tokenizer.chat_template"), vocabulary)
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{path}: cannot read the tokenizer ({error!r}); {remedy}") from error
