"""Whether attention is overridden, as a value that is part of the key of each of JAX's caches."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class Settings:
    """Compared by value, so that a block that is entered on every step does not compile on every step."""

    reproducible: bool


# A `Settings`, or None outside an override. It is made at import, because making one is not thread-safe.
CURRENT = jax.make_user_context(None)
