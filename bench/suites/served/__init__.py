"""The cases, contenders and race of the `serving` suite."""
