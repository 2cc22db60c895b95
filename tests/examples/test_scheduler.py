"""The server's scheduler and pages, with a model of a device that stores contexts instead of keys."""

import zlib

import numpy as np
import pytest

from examples.serving.pages import Pages
from examples.serving.scheduler import Request, Scheduler

STOP = 0


def next_token(context):
    return zlib.crc32(bytes(context)) % 7


def answer_alone(request):
    answer = []
    while len(answer) < request.limit and (token := next_token(request.prompt + answer)) != STOP:
        answer.append(token)
    return answer


def step(memory, batch, size):
    """Like a key, what is stored for a token depends on all before it. It must be there when it is read."""
    contexts, starts = [], batch.query_starts
    for start, end, length, table in zip(
        starts[:-1], starts[1:], batch.lengths, batch.page_table, strict=True
    ):
        places = [(table[position // size], position % size) for position in range(length)]
        known = length - (end - start)
        assert batch.positions[start:end].tolist() == list(range(known, length))
        context = [memory[place][-1] for place in places[:known]] + batch.tokens[start:end].tolist()
        memory |= {places[position]: context[: position + 1] for position in range(known, length)}
        contexts.append((context, places))
    for context, places in contexts:
        assert [memory[place] for place in places] == [context[: end + 1] for end in range(len(context))]
    return [next_token(context) for context, _ in contexts]


def run(requests, pages, slots=4, rows=16):
    """Returns each step's batch."""
    scheduler, memory, batches = Scheduler(pages, slots, rows, {STOP}), {}, []
    for request in requests:
        scheduler.add(request)
    while not all(request.done for request in requests):
        batches.append(batch := scheduler.next_batch())
        assert scheduler.running
        assert np.diff(batch.query_starts)[: len(scheduler.running)].all()
        scheduler.accept(step(memory, batch, pages.size))
    assert [request.answer for request in requests] == list(map(answer_alone, requests))
    assert sorted(pages.free) == list(range(pages.count))
    assert {len(batch.tokens) for batch in batches} <= {slots, rows}
    return batches


def test_random_mixes_get_the_answers_of_each_alone_and_return_all_pages():
    for seed in range(300):
        draw = np.random.default_rng(seed).integers
        stems = draw(3, size=(3, 30)).tolist()
        prompts = [stems[draw(3)][: draw(1, 30)] + draw(3, size=draw(4)).tolist() for _ in range(draw(1, 20))]
        requests, size = [Request(prompt, int(draw(1, 9))) for prompt in prompts], int(draw(1, 9))
        count = max(request.pages_needed(size) for request in requests) * int(draw(2, 8)) // 2
        run(requests, Pages(count, size), slots=int(draw(1, 7)), rows=int(draw(1, 40)))


def test_long_prompt_is_read_in_chunks_beside_an_answer():
    batches = run([Request([1, 2], 4), Request([3] * 14, 1)], Pages(8, 4), slots=2, rows=6)
    assert [np.diff(batch.query_starts).tolist() for batch in batches] == [[2, 4], [1, 5], [1, 5], [1, 0]]
    assert [len(batch.tokens) for batch in batches] == [6, 6, 6, 2]


@pytest.mark.parametrize("slots", [1, 4], ids=["in-turn", "together"])
def test_full_pages_of_a_prefix_are_computed_once(slots):
    stem = list(range(1, 9))
    requests = [
        Request(x, 2) for x in ([*stem, 1], [*stem, 2], stem, [*stem[:6], 9, 9, 9], [9, *stem[1:], 1])
    ]
    run(requests, Pages(20, 4), slots, rows=64)
    assert [request.shared for request in requests] == [0, 8, 4, 4, 0]


@pytest.mark.parametrize(("second", "together"), [([1] * 9, True), ([2] * 9, False)], ids=["alike", "unlike"])
def test_request_waits_for_pages_unless_it_can_share_them(second, together):
    batches = run([Request([1] * 9, 3), Request(second, 3)], Pages(4, 4))
    assert any(batch.lengths[1] for batch in batches) == together


def test_prefix_is_evicted_last_and_from_its_end():
    requests = [Request([1] * 9, 1), Request([2] * 5, 1), Request([1] * 9, 1)]
    run(requests, Pages(3, 4), slots=1)
    assert requests[2].shared == 4


def test_request_larger_than_the_cache_is_refused():
    scheduler = Scheduler(Pages(3, 4), slots=2, rows=8)
    scheduler.add(Request([1] * 9, 3))
    with pytest.raises(ValueError, match="holds 12 tokens, but 16 are needed"):
        scheduler.add(Request([1] * 9, 4))
    assert len(scheduler.waiting) == 1
