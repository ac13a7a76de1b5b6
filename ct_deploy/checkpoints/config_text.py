"""The values in a config that is written as Python, read without running it."""

import ast
import warnings
from dataclasses import dataclass
from typing import Any

from ct_deploy.runtime.errors import DeployError, first_line

MAX_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class Code:
    """An expression that only running it would give a value. Harmless until a setting that matters is one."""

    line: int

    def __repr__(self) -> str:
        return f"<code on line {self.line}>"


def parse_config(text: str) -> dict[str, Any]:
    """The top-level assignments of literals, lists, tuples and dicts. Any other expression gives `Code`."""
    if len(text) > MAX_CHARACTERS:
        raise DeployError(f"its config is over the limit of {MAX_CHARACTERS:,} characters. Is it the right file?")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a Windows path in a string is an "invalid escape sequence"
            statements = ast.parse(text).body
        return {
            target.id: _value(statement.value)
            for statement in statements
            if isinstance(statement, ast.Assign)
            for target in statement.targets
            if isinstance(target, ast.Name)
        }
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise DeployError(f"its config cannot be parsed ({first_line(error)}). Save the checkpoint again.") from error


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items) | ast.Tuple(items):
            return tuple(map(_value, items))
        case ast.Dict(keys, values) if all(keys):
            return {_value(key): _value(value) for key, value in zip(keys, values, strict=True) if key}
        case ast.Call(ast.Name("dict"), [], keywords) if all(keyword.arg for keyword in keywords):
            return {keyword.arg: _value(keyword.value) for keyword in keywords}
    return Code(node.lineno)
