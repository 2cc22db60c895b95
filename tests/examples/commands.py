"""Runs the examples' commands."""

import pytest

IN_FLOAT32 = ["--dtype", "float32"]


def refusal(command, capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        command.main(list(map(str, arguments)))
    return capsys.readouterr().err
