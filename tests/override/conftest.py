import os

from tests.support.paths import CACHE

os.environ["KERAS_BACKEND"] = "jax"
os.environ["KERAS_HOME"] = str(CACHE / "keras")  # Keras writes its settings there when it is imported.
