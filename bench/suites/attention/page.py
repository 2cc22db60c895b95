"""The code of docs/guide/recipes.md, so that what is timed is what the page shows."""

import ast
import functools
import re
import types
from pathlib import Path

_PAGE = Path(__file__).parents[3] / "docs" / "recipes.md"


@functools.cache
def recipes() -> types.ModuleType:
    """Only the imports and the functions' definitions run, not the examples."""
    tree, text = ast.Module([], []), _PAGE.read_text()
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        # Blank lines in front, so that an error names the page's own line.
        tree.body += ast.parse("\n" * text.count("\n", 0, block.start(1)) + block[1]).body
    tree.body = [x for x in tree.body if isinstance(x, ast.Import | ast.ImportFrom | ast.FunctionDef)]
    module = types.ModuleType("recipes")
    exec(compile(tree, _PAGE, "exec"), vars(module))
    return module
