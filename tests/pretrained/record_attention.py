"""Writes tests/data/pretrained_attention/. It downloads GPT-2 and T5-small, about 800 MB.

Run it from the checkout's root: `python -m tests.pretrained.record_attention`.
"""

import numpy as np

from tests.pretrained.numpy_models import GPT2, T5, log_softmax
from tests.support.paths import ROOT

FOLDER = ROOT / "tests/data/pretrained_attention"
HEADS = {"gpt2": 6, "t5_encoder": 3, "t5_decoder": 2, "t5_cross": 2}

GETTYSBURG_ADDRESS = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in "
    "Liberty, and dedicated to the proposition that all men are created equal. Now we are engaged in a great "
    "civil war, testing whether that nation, or any nation so conceived and so dedicated, can long endure. "
    "We are met on a great battle-field of that war. We have come to dedicate a portion of that field, as a "
    "final resting place for those who here gave their lives that that nation might live. It is altogether "
    "fitting and proper that we should do this. But, in a larger sense, we can not dedicate -- we can not "
    "consecrate -- we can not hallow -- this ground. The brave men, living and dead, who struggled here, "
    "have consecrated it, far above our poor power to add or detract. The world will little note, nor long "
    "remember what we say here, but it can never forget what they did here. It is for us the living, rather, "
    "to be dedicated here to the unfinished work which they who fought here have thus far so nobly advanced. "
    "It is rather for us to be here dedicated to the great task remaining before us -- that from these "
    "honored dead we take increased devotion to that cause for which they gave the last full measure of "
    "devotion -- that we here highly resolve that these dead shall not have died in vain -- that this "
    "nation, under God, shall have a new birth of freedom -- and that government of the people, by the "
    "people, for the people, shall not perish from the earth."
)
DECLARATION_OF_INDEPENDENCE = (
    "When in the Course of human events, it becomes necessary for one people to dissolve the political bands "
    "which have connected them with another, and to assume among the powers of the earth, the separate and "
    "equal station to which the Laws of Nature and of Nature's God entitle them, a decent respect to the "
    "opinions of mankind requires that they should declare the causes which impel them to the separation. We "
    "hold these truths to be self-evident, that all men are created equal, that they are endowed by their "
    "Creator with certain unalienable Rights, that among these are Life, Liberty and the pursuit of "
    "Happiness."
)


def chosen_heads(calls, count):
    """Pairs (layer, head): the most extreme head of each of the most extreme layers, and the median head."""
    peaks = np.stack([call.peaks for call in calls])
    extreme = [(layer, peaks[layer].argmax()) for layer in np.argsort(-peaks.max(axis=1))[: count - 1]]
    return [*extreme, np.unravel_index(np.argsort(peaks, axis=None)[peaks.size // 2], peaks.shape)]


def save(kind, calls):
    """Heads are independent, so those of several layers stand side by side as one call's."""
    heads = chosen_heads(calls, HEADS[kind])
    arrays = dict(calls[0].arrays)
    for name, axis in {"query": 2, "key": 2, "value": 2, "bias": 1}.items():
        if name in arrays:
            parts = [calls[layer].arrays[name].take(head, axis) for layer, head in heads]
            arrays[name] = np.stack(parts, axis).astype(np.float16)
    np.savez_compressed(FOLDER / f"{kind}.npz", layers_and_heads=heads, **arrays)
    for layer, head in heads:
        print(f"{kind}: layer {layer}, head {head}, largest score {calls[layer].peaks[head]:.0f}")


def print_loss(model, logits, targets):
    losses = -np.take_along_axis(log_softmax(logits), targets[..., None], -1)[..., 0]
    print(f"{model.NAME}: {losses.mean():.2f} nats a token")


def main():
    gpt2 = GPT2()
    ids = np.array([gpt2.tokenizer.encode(GETTYSBURG_ADDRESS).ids])
    print_loss(gpt2, gpt2.logits(ids)[:, :-1], ids[:, 1:])

    t5, texts = T5(), (GETTYSBURG_ADDRESS, DECLARATION_OF_INDEPENDENCE)
    # The decoder is led through the texts themselves: a true summary would fill less than a tile.
    source, target = t5.encode_padded(f"summarize: {text}" for text in texts), t5.encode_padded(texts)
    # It copies well only at first: from a distance of 113 on, the published decoder's biases reach 48.
    print_loss(t5, t5.logits(source, target)[:, :100], target[:, :100])

    FOLDER.mkdir(exist_ok=True)
    for kind, calls in (gpt2.calls | t5.calls).items():
        save(kind, calls)


if __name__ == "__main__":
    main()
