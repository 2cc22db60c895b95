"""A checkpoint's tokenizer and chat template."""

import datetime
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import jinja2.sandbox
import tokenizers.decoders

from examples.llama.checkpoint import Checkpoint


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _render(template: str, **variables: Any) -> str:
    """Renders a chat template with the Jinja settings and functions that transformers uses."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    functions = {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
    try:
        return environment.from_string(template, functions).render(**variables)
    except jinja2.TemplateError as error:
        raise ValueError(f"the checkpoint's chat template failed: {error}") from error


def _chat_template(checkpoint: Checkpoint, settings: dict[str, Any]) -> str | None:
    if (path := checkpoint.folder / "chat_template.jinja").exists():
        return path.read_text("utf-8-sig")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return {named["name"]: named["template"] for named in template}.get("default")
    return template


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        path = checkpoint.folder / "tokenizer.json"
        settings = checkpoint.read_json("tokenizer_config.json", optional=True)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"cannot read {path}: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._vocabulary = checkpoint.config.vocabulary
        self.chat_template = _chat_template(checkpoint, settings)
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        stop_tokens = {self._tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))}
        for name in ("config.json", "generation_config.json"):
            ids = checkpoint.read_json(name, optional=True).get("eos_token_id")
            stop_tokens.update(ids if isinstance(ids, list) else [ids])
        self.stop_tokens = {token for token in stop_tokens if token is not None}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        text.encode()  # Raises a ValueError for what the command line could not decode.
        tokens = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        if max(tokens, default=0) >= self._vocabulary:
            raise ValueError(
                f"tokenizer.json gives token {max(tokens):,}, but the model has only {self._vocabulary:,}"
            )
        return tokens

    def encode_chat(self, message: str, system: str | None = None) -> list[int]:
        """The tokens of a conversation, up to the start of the model's answer."""
        if self.chat_template is None:
            raise ValueError("the checkpoint has no chat template")
        turns = {"system": system, "user": message}
        messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
        text = _render(
            self.chat_template,
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
            **self._special_tokens,
        )
        return self.encode(text, add_special_tokens=False)  # The template has written them.

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that `tokens` add to the prompt. A character is yielded once all its bytes have come."""
        stream = tokenizers.decoders.DecodeStream(list(prompt), skip_special_tokens=True)
        for token in tokens:
            if text := stream.step(self._tokenizer, token):
                yield text
