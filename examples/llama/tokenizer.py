"""A checkpoint's tokenizer and chat template."""

import dataclasses
import datetime
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox
import tokenizers.decoders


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


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    codec: tokenizers.Tokenizer
    vocabulary: int  # The model's.
    chat_template: str | None
    special_tokens: Mapping[str, str]  # The template's variables, such as `bos_token`.
    stop_tokens: Container[int]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        text.encode()  # Raises a ValueError for what the command line could not decode.
        tokens = self.codec.encode(text, add_special_tokens=add_special_tokens).ids
        if max(tokens, default=0) >= self.vocabulary:
            raise ValueError(
                f"the tokenizer gives token {max(tokens):,}, but the model has only {self.vocabulary:,}"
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
            **self.special_tokens,
        )
        return self.encode(text, add_special_tokens=False)  # The template has written them.

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that `tokens` add to the prompt. A character is yielded once all its bytes have come."""
        stream = tokenizers.decoders.DecodeStream(list(prompt), skip_special_tokens=True)
        for token in tokens:
            if text := stream.step(self.codec, token):
                yield text
