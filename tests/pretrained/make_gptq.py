"""Quantizes SmolLM2 with GPTQModel on a CPU, and prints the perplexity that GPTQModel's own layers give it.

It needs gptqmodel, and no JAX. Run it from the checkout's root:
`python -m tests.pretrained.make_gptq TEXT FOLDER`. It scores the tokens that `examples.perplexity` scores
with `--context 512`, and calibrates on the end of the text. If the folder exists, it only scores.

On two cores, GPTQModel needs GPTQMODEL_CPU_WORKERS=2. TORCHDYNAMO_DISABLE=1 skips its compiling.
"""

import sys
from pathlib import Path

import torch
import transformers
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, WINDOWS, CALIBRATION_WINDOWS = 512, 8, 12


def quantize(tokens, folder):
    # Groups of the usual 128 do not divide the 576 inputs.
    config = QuantizeConfig(bits=4, group_size=64, desc_act=True, device="cpu", offload_to_disk=False)
    model = GPTQModel.load(SMOLLM, config, dtype=torch.float32)
    samples = tokens[-CALIBRATION_WINDOWS * CONTEXT :].reshape(-1, 1, CONTEXT)
    model.quantize([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in samples])
    model.save(folder)


@torch.no_grad()
def perplexity(tokens, folder):
    model = GPTQModel.load(folder, backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
    losses = [
        torch.nn.functional.cross_entropy(model(window[None, :-1]).logits[0].float(), window[1:])
        for window in tokens.unfold(0, CONTEXT + 1, CONTEXT)[:WINDOWS]
    ]
    return torch.stack(losses).mean().exp().item()


def main(text, folder):
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(SMOLLM).encode(Path(text).read_text()))
    if not Path(folder).exists():
        quantize(tokens, folder)
    print(f"perplexity {perplexity(tokens, folder):.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
