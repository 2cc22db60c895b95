import os
import sys

from bench.cli import main

# JAX reads this when it first uses the GPU. It would take most of the memory, and PyTorch needs some too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
sys.exit(main())
