"""Writes tests/data/llama_reference.npz: what `transformers` makes of SmolLM2 and of the tiny checkpoints.

It needs torch and transformers, and no JAX. Run it from the checkout's root:
`python -m tests.pretrained.record_llama`.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.pretrained import tiny_llama
from tests.support.paths import ROOT

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France? Café, 東京, 🙂"
COLUMN_STEP = 191  # All of SmolLM2's logits would take 10 MB.


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def chat(source, **turns):
    messages = [{"role": role, "content": text} for role, text in turns.items()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]


@torch.no_grad()
def main():
    model, prompt = load(SMOLLM), chat(SMOLLM, user=QUESTION)
    tokens = model.generate(prompt, max_new_tokens=24, do_sample=False)
    logits = model(tokens).logits[0]
    arrays = {
        "smollm.question": QUESTION,
        "smollm.prompt": prompt[0],
        "smollm.answer": tokens[0, prompt.shape[1] :],
        "smollm.columns": np.arange(0, logits.shape[1], COLUMN_STEP),
        "smollm.logits": logits[:, ::COLUMN_STEP],
        "smollm.log_sum_exp": logits.logsumexp(-1),
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name in tiny_llama.CONFIGS:
            folder = tiny_llama.write(Path(scratch, name), name)
            model, tokens = load(folder), torch.tensor(tiny_llama.TOKENS)
            output = model(tokens, labels=tokens)
            arrays[f"{name}.logits"], arrays[f"{name}.loss"] = output.logits, output.loss
        arrays["tiny.chat"] = chat(Path(scratch, "tied"), system="Be brief.", user="Hi")[0]
    np.savez_compressed(
        ROOT / "tests/data/llama_reference.npz", **{k: np.asarray(x) for k, x in arrays.items()}
    )
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
