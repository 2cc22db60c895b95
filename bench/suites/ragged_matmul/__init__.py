"""The cases, contenders and race of the `experts` suite."""
