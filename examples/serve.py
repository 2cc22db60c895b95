"""Answers a file of prompts with continuous batching, over a paged KV cache."""

import argparse
import collections
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from examples import arguments
from examples.arguments import positive, report
from examples.llama import answering, options
from examples.llama.checkpoint import Checkpoint
from examples.llama.config import Config
from examples.llama.model import Llama
from examples.serving.engine import Engine
from examples.serving.meter import Meter
from examples.serving.pages import Pages
from examples.serving.scheduler import Request, Scheduler
from examples.text import read_prose

DEFAULT_PROMPTS = Path(__file__).parent / "serving/prompts.txt"


def make_parser() -> argparse.ArgumentParser:
    parser = options.model_parser("serve", __doc__)
    add = parser.add_argument
    add("prompts", nargs="?", type=Path, default=DEFAULT_PROMPTS, help="one a line (default: 32 samples)")
    answering.add_options(parser)
    add("--slots", type=positive, default=16, help="the most requests in a step (default: %(default)s)")
    add("--step-tokens", type=positive, default=256, help="the most tokens in a step (default: %(default)s)")
    add("--cache-tokens", type=positive, help="the cache's size (default: enough for the longest requests)")
    add("--page-size", type=positive, default=16, help="tokens a page (default: %(default)s)")
    add("--fp8-cache", action="store_true", help="store keys and values in 8 bits; needs a 16-bit --dtype")
    return parser


def read_prompts(path: Path) -> dict[int, str]:
    """By line number."""
    lines = enumerate(read_prose(path).split("\n"), 1)
    if prompts := {number: line.strip() for number, line in lines if line.strip()}:
        return prompts
    raise ValueError(f"{path} has no prompts; write one on each line")


def count_pages(requests: Sequence[Request], config: Config, args: argparse.Namespace) -> int:
    if args.cache_tokens:
        return -(-args.cache_tokens // args.page_size)
    possible = (x for x in requests if len(x.prompt) + x.limit <= config.longest_context)
    return sum(sorted(x.pages_needed(args.page_size) for x in possible)[-args.slots :])


def refusal(request: Request, config: Config, scheduler: Scheduler) -> str | None:
    """Queues the request, or says why it cannot be."""
    remedy = "shorten the prompt or lower --tokens"
    try:
        config.check_context(len(request.prompt) + request.limit)
        remedy = f"raise --cache-tokens, {remedy}"
        scheduler.add(request)
    except ValueError as error:
        return f"{error} ({len(request.prompt):,} of the prompt, {request.limit:,} to generate); {remedy}"
    return None


def start_engine(model: Llama, scheduler: Scheduler, args: argparse.Namespace) -> Engine:
    pages, dtype = scheduler.pages, "float8_e4m3fn" if args.fp8_cache else args.dtype
    try:
        engine = Engine(model, pages, dtype, args.temperature)
        size = sum(x.nbytes for x in jax.tree.leaves(engine.cache))
        report(f"cache: {size / 1e6:,.1f} MB, {pages.count * pages.size:,} tokens in {dtype}\ncompiling")
        for batch in scheduler.empty_batches():
            engine.step(batch)
    except jax.errors.JaxRuntimeError as error:
        if "out of memory" not in str(error).lower():
            raise
        raise ValueError(
            f"the device has no room for a cache of {pages.count * pages.size:,} tokens and steps of "
            f"{scheduler.rows:,}; lower --cache-tokens or --step-tokens"
        ) from error
    return engine


def serve(engine: Engine, scheduler: Scheduler) -> Iterator[Request]:
    """Yields the requests in the order that they came, each once it is done."""
    meter, unanswered = Meter(scheduler), collections.deque(scheduler.waiting)
    while unanswered:
        meter.record_step(scheduler.accept(engine.step(scheduler.next_batch())))
        while unanswered and unanswered[0].done:
            yield unanswered.popleft()
    meter.summarize()


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.fp8_cache and args.dtype == "float32":
        parser.error("--fp8-cache needs 16-bit activations, but --dtype is float32; give --dtype bfloat16")
    with arguments.reporting_bad_input(parser):
        prompts, checkpoint = read_prompts(args.prompts), Checkpoint(args.model)
        tokenizer, config = checkpoint.tokenizer(args.tokenizer), checkpoint.config
        requests = [
            Request(answering.encode_prompt(tokenizer, text, args), args.tokens, (args.seed + index) % 2**31)
            for index, text in enumerate(prompts.values())
        ]
        pages = Pages(count_pages(requests, config, args), args.page_size)
        scheduler = Scheduler(pages, args.slots, args.step_tokens, tokenizer.stop_tokens)
        texts = {}
        for request, (line, text) in zip(requests, prompts.items(), strict=True):
            if reason := refusal(request, config, scheduler):
                report(f"refused line {line}, {text[:40] + '...' * (len(text) > 40)!r}: {reason}")
            else:
                texts[request] = text
        if not texts:
            raise ValueError(f"every prompt in {args.prompts} was refused")
        engine = start_engine(answering.load_model(checkpoint, args), scheduler, args)

    escape = sys.stdout.encoding != "utf-8"  # Other encodings lack some characters.
    for request in serve(engine, scheduler):
        answer = "".join(tokenizer.stream(request.prompt, request.answer))
        print(json.dumps({"prompt": texts[request], "answer": answer}, ensure_ascii=escape), flush=True)
    if len(texts) < len(prompts):
        report(f"refused: {len(prompts) - len(texts):,} of {len(prompts):,} prompts, which are named above")
        sys.exit(1)


if __name__ == "__main__":
    main()
