"""Chooses each step's tokens: one of every request that is answering, and then chunks of prompts."""

import collections
import dataclasses
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from examples.serving.pages import Pages


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    limit: int  # The most tokens in the answer.
    seed: int = 0
    answer: list[int] = dataclasses.field(default_factory=list)
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0  # Tokens whose keys and values are in the pages.
    shared: int = 0  # Those of them that another request computed.
    done: bool = False

    @property
    def unread(self) -> list[int]:
        return self.answer[-1:] or self.prompt[self.cached :]

    def pages_needed(self, page_size: int) -> int:
        return math.ceil((len(self.prompt) + self.limit) / page_size)


class Batch(NamedTuple):
    """The requests' new tokens, end to end. Rows and slots that are left over belong to no request."""

    tokens: np.ndarray  # [rows]
    positions: np.ndarray  # [rows]
    query_starts: np.ndarray  # [slots + 1]
    lengths: np.ndarray  # [slots], with the new tokens.
    page_table: np.ndarray  # [slots, pages]
    seeds: np.ndarray  # [slots]

    @classmethod
    def empty(cls, rows: int, slots: int, pages: int) -> "Batch":
        return cls(*(np.zeros(x, np.int32) for x in (rows, rows, slots + 1, slots, (slots, pages), slots)))


class Scheduler:
    """First come, first served. A request starts with all the pages it may need, so none is ever stopped."""

    def __init__(self, pages: Pages, slots: int, rows: int, stop_tokens: Container[int] = ()) -> None:
        self.pages, self.slots, self.rows, self._stop_tokens = pages, min(slots, rows), rows, stop_tokens
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []
        self._most_pages = 1

    def add(self, request: Request) -> None:
        """Raises a ValueError for one that would wait for ever."""
        size = self.pages.size
        if (needed := request.pages_needed(size)) > self.pages.count:
            raise ValueError(
                f"the cache holds {self.pages.count * size:,} tokens, but {needed * size:,} are needed"
            )
        self._most_pages = max(self._most_pages, needed)
        self.waiting.append(request)

    def empty_batches(self) -> list[Batch]:
        """One of each shape. Most steps only decode, and a row for each slot is enough for those."""
        return [Batch.empty(rows, self.slots, self._most_pages) for rows in sorted({self.slots, self.rows})]

    def next_batch(self) -> Batch:
        """Slot `i` is `running[i]`. Only the last can have too many tokens, and the rest of them wait."""
        wanted = sum(len(request.unread) for request in self.running)
        # With rows to spare, all earlier prompts end in this step, so shared pages are filled in time.
        while self.waiting and len(self.running) < self.slots and wanted < self.rows and self._start_next():
            wanted += len(self.running[-1].unread)

        batches = self.empty_batches()
        batch, start = batches[0 if wanted <= self.slots else -1], 0
        for slot, request in enumerate(self.running):
            tokens = request.unread[: self.rows - start]
            end = start + len(tokens)
            batch.tokens[start:end] = tokens
            batch.positions[start:end] = request.cached + np.arange(len(tokens))
            request.cached += len(tokens)
            batch.query_starts[slot + 1 :] = start = end
            batch.lengths[slot], batch.seeds[slot] = request.cached, request.seed
            batch.page_table[slot, : len(request.pages)] = request.pages
        return batch

    def accept(self, tokens: Sequence[int]) -> list[Request]:
        """Takes the token that follows each slot of the last batch. Returns the requests that needed it."""
        answering = [request for request in self.running if request.cached >= len(request.prompt)]
        for request, token in zip(answering, tokens, strict=False):
            if token not in self._stop_tokens:
                request.answer.append(token)
            if token in self._stop_tokens or len(request.answer) == request.limit:
                request.done = True
                self.pages.give_back(request.pages)
                self.running.remove(request)
        return answering

    def _start_next(self) -> bool:
        request = self.waiting[0]
        if taken := self.pages.take(request.prompt, request.pages_needed(self.pages.size)):
            request.pages, request.shared = taken
            request.cached = request.shared
            self.running.append(self.waiting.popleft())
        return taken is not None
