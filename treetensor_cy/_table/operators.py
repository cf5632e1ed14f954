"""Python's operators, and the names that the table has for them."""

import operator
from collections.abc import Iterator
from typing import Any

_ARITHMETIC = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "matmul": "matmul",
}
_COMPARISONS = {name: name for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_UNARY = {"neg": "neg", "pos": "positive", "abs": "abs", "invert": "bitwise_not"}


def all_operators() -> Iterator[tuple[str, Any, str, bool]]:
    """Each special method: its name, its function, the table's name, and if it is reflected."""
    for python_name, name in (_ARITHMETIC | _COMPARISONS | _UNARY).items():
        function = getattr(operator, f"__{python_name}__")
        yield f"__{python_name}__", function, name, False
        if python_name in _ARITHMETIC:
            yield f"__r{python_name}__", function, name, True
        if python_name in _ARITHMETIC and name != "matmul":
            yield f"__i{python_name}__", getattr(operator, f"__i{python_name}__"), name + "_", False
