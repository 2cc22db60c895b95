"""The suites. To add one, write a module here and name it in `SUITES`.

A suite has `CASES`, each with a `name`, and `run(cases, settings)`, which returns whether jax_fmha's results
were right. One that races attention cases leaves the work to `bench.race_suite`.
"""

SUITES = {
    "dense": "speed of plain and causal attention, forward and training",
    "warp": "the dense cases with the mma.sync kernels, against FlashAttention-2",
    "shapes": "speed at the head dims, lengths and types of real models",
    "options": "speed with packing, a window, a softcap, a bias and dropout",
    "functions": "score_mod and mask_mod, against the built-in options and flex_attention",
    "reproducible": "what reproducible=True adds to the time of training",
    "decode": "speed of attention over a cache: contiguous, paged and partly filled",
    "quantized": "speed of products with quantized weights, against float16",
    "gemm": "speed of the dense product for each dtype, against XLA's",
    "startup": "time of a kernel's first call, cold and from the disk cache",
    "memory": "temporary memory of training at long lengths",
    "model": "step time and loss of the example transformer",
    "llama": "time of a Llama-3-8B-shaped model's decoding step, quantized and in 16 bits",
}
