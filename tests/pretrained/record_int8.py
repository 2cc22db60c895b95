"""Writes the heads of SmolLM2 and ViT-base that suffer most from 8-bit attention to tests/data, and prints
the errors of all heads. It downloads both models, about 620 MB.

Run it from the checkout's root: `python -m tests.pretrained.record_int8`.
"""

import matplotlib.cbook
import numpy as np
from PIL import Image

from tests.pretrained.numpy_models import SmolLM2, ViT
from tests.pretrained.record_attention import (
    DECLARATION_OF_INDEPENDENCE,
    FOLDER,
    GETTYSBURG_ADDRESS,
    print_loss,
)
from tests.support.attention import int8

KEPT_KEY_HEADS = 3


def save(kind, calls, group, is_causal):
    """Those of all layers stand side by side as one call's."""
    query, key, value = (
        np.concatenate([call.arrays[name] for call in calls], 2).astype(np.float16)
        for name in ("query", "key", "value")
    )
    key, value = key[:, :, ::group], value[:, :, ::group]
    errors = int8.errors(
        *(int8.float32_attention(query, key, value, is_causal, in_int8=x) for x in (True, False))
    )
    print(f"{kind}: {errors.size} heads, median error {np.median(errors):.2%}, worst {errors.max():.2%}")
    worst = np.argsort(-errors.reshape(-1, group).max(1))[:KEPT_KEY_HEADS]
    np.savez_compressed(
        FOLDER / f"{kind}.npz",
        layers_and_heads=np.transpose(np.divmod(worst, key.shape[2] // len(calls))),
        query=query[:, :, (worst[:, None] * group + np.arange(group)).ravel()],
        key=key[:, :, worst],
        value=value[:, :, worst],
    )


def main():
    smollm = SmolLM2()
    ids = np.array([smollm.tokenizer.encode(f"{GETTYSBURG_ADDRESS} {DECLARATION_OF_INDEPENDENCE}").ids])
    print_loss(smollm, smollm.logits(ids)[:, :-1], ids[:, 1:])
    save("smollm", smollm.calls["smollm"], smollm.GROUP, is_causal=True)

    vit = ViT()
    image = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")).resize((vit.SIDE, vit.SIDE))
    print(
        f"{vit.NAME}: class {vit.logits(np.float32(image)[None] / 127.5 - 1).argmax()}"
    )  # 652 is a uniform.
    save("vit", vit.calls["vit"], 1, is_causal=False)


if __name__ == "__main__":
    main()
