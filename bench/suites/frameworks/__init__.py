"""One causal transformer in each framework, written with its stock layers, and the suite that times them."""
