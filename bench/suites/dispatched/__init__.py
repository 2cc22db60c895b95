"""The cases and race of the `dispatch` suite."""
