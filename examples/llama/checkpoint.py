"""Opens a checkpoint of either kind, and loads its model."""

from jax.typing import DTypeLike

from examples.llama.folder import Folder
from examples.llama.gguf_files.reader import GgufFile
from examples.llama.layers import Quantization
from examples.llama.model import Llama
from examples.llama.tokenizer import Tokenizer
from examples.llama.weights import Weight
from jax_fmha import QuantizedWeight

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _open(source: str) -> Folder | GgufFile:
    return GgufFile(source) if source.lower().endswith(".gguf") else Folder(source)


class Checkpoint:
    def __init__(self, source: str = DEFAULT_MODEL) -> None:
        self._source, self._files = source, _open(source)
        self.config = self._files.config
        self.method = self._files.method  # Such as "gptq" or "Q4_K_M", or None if it is not quantized.

    def tokenizer(self, source: str | None = None) -> Tokenizer:
        """Its own, or that of another checkpoint."""
        return (_open(source) if source else self._files).tokenizer(self.config.vocabulary)

    def check(self, quantization: Quantization) -> None:
        if self.method and quantization.format:
            raise ValueError(
                f"{self._source} is quantized already ({self.method}), so it cannot become "
                f"{quantization.format}; run it as it is, or give --model the unquantized checkpoint"
            )

    def load(self, dtype: DTypeLike, quantization: Quantization | None = None, seed: int = 0) -> Llama:
        self.check(quantization or Quantization())

        def tensor(name: str, shape: tuple[int, ...]) -> Weight:
            weight = self._files.tensor(name, shape)
            return weight if isinstance(weight, QuantizedWeight) else weight.astype(dtype)

        return Llama(self.config, tensor, quantization, seed)
