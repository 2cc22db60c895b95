"""Times the serving, and reports its progress."""

import statistics
import time
from collections.abc import Sequence

from examples.arguments import report
from examples.serving.scheduler import Request, Scheduler

SECONDS_A_REPORT = 2.0


class Meter:
    """All requests arrive as it starts, so the time to a first token includes the wait for a slot."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._requests = scheduler, list(scheduler.waiting)
        self._start = time.perf_counter()
        self._seconds = self._reported = 0.0
        self._first_token: dict[Request, float] = {}

    def record_step(self, answering: Sequence[Request]) -> None:
        self._seconds = time.perf_counter() - self._start
        for request in answering:
            self._first_token.setdefault(request, self._seconds)
        if self._seconds - self._reported >= SECONDS_A_REPORT:
            self._reported = self._seconds
            self._report_progress()

    def summarize(self) -> None:
        self._report_progress()
        prompts = sum(len(request.prompt) for request in self._requests)
        shared = sum(request.shared for request in self._requests)
        waits = self._first_token.values()
        report(f"\nprompts: {prompts:,} tokens, of which {shared:,} came from shared pages")
        report(f"answers: {self._generated:,} tokens, {self._generated / self._seconds:,.1f} tokens/s")
        report(
            f"time to the first token: least {min(waits):,.3f} s, "
            f"median {statistics.median(waits):,.3f} s, most {max(waits):,.3f} s"
        )

    @property
    def _generated(self) -> int:
        return sum(len(request.answer) for request in self._requests)

    def _report_progress(self) -> None:
        scheduler, pages = self._scheduler, self._scheduler.pages
        report(
            f"{self._seconds:6.1f} s: {sum(request.done for request in self._requests):,} done, "
            f"{len(scheduler.running):,} running, {len(scheduler.waiting):,} waiting, "
            f"{self._generated:,} tokens, {1 - len(pages.free) / pages.count:.0%} of the cache in use"
        )
