"""Runs the server's model over whole texts."""

import jax.numpy as jnp

from examples.serving import engine
from examples.serving.pages import Pages
from examples.serving.scheduler import Request, Scheduler


def paged_logits(model, texts, cache_dtype, rows, slots=2):
    """Yields the logits of every token of `texts`, a step at a time. No text may start as another does."""
    requests = [Request(list(text), limit=1) for text in texts]
    pages = Pages(slots * max(request.pages_needed(16) for request in requests), 16)
    scheduler, cache = Scheduler(pages, slots, rows), engine.empty_cache(model, pages, cache_dtype)
    for request in requests:
        scheduler.add(request)
    while not requests[-1].done:
        batch = scheduler.next_batch()
        x, cache = engine.forward(model, cache, batch)
        assert cache[0][0].dtype == jnp.dtype(cache_dtype)
        yield model.ends.logits(x)[: batch.query_starts[-1]]
        scheduler.accept([0] * slots)
    assert not any(request.shared for request in requests)
