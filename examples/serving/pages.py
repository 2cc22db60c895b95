"""Hands out the KV cache's pages. Prompts that start alike get the same ones."""

import collections
import hashlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np


class Pages:
    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size
        # In the order of reuse. A free page keeps its prefix until then, for later prompts to find.
        self.free = collections.OrderedDict.fromkeys(range(count))
        self._users = [0] * count
        self._page_of: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}

    def take(self, prompt: Sequence[int], count: int) -> tuple[list[int], int] | None:
        """`count` pages, and how many of the prompt's tokens they hold already. None if too few are free.

        The prompt's other pages are offered at once, so the caller must fill them before the next `take`'s
        are read.
        """
        prefixes = list(self._prefixes(prompt))
        shared = [self._page_of[x] for x in itertools.takewhile(self._page_of.__contains__, prefixes)]
        if count - sum(page not in self.free for page in shared) > len(self.free):
            return None
        for page in shared:
            self.free.pop(page, None)
        pages = shared + [self._evict() for _ in range(count - len(shared))]
        for page in pages:
            self._users[page] += 1
        for prefix, page in zip(prefixes, pages, strict=False):
            self._page_of[prefix], self._prefix_of[page] = page, prefix
        return pages, len(shared) * self.size

    def give_back(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # So a prefix is evicted from its end.
            self._users[page] -= 1
            if not self._users[page]:
                self.free[page] = None
                self.free.move_to_end(page, last=page in self._prefix_of)

    def _evict(self) -> int:
        page, _ = self.free.popitem(last=False)
        if page in self._prefix_of:
            del self._page_of[self._prefix_of.pop(page)]
        return page

    def _prefixes(self, prompt: Sequence[int]) -> Iterator[bytes]:
        """For each full page, a digest of all tokens up to its end, since its keys depend on them all.

        The last token is never shared: the answer starts from its logits.
        """
        digest = hashlib.sha256()
        for end in range(self.size, len(prompt), self.size):
            digest.update(np.array(prompt[end - self.size : end], np.int32).tobytes())
            yield digest.digest()
