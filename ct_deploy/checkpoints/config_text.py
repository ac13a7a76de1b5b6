"""The values in a config that is written as Python, read without running it."""

import ast
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.files import read_text

MAX_CHARACTERS = 2_000_000
_MOST_FILES = 64


@dataclass(frozen=True)
class Code:
    """An expression that only running it would give a value. Harmless until a setting that matters is one."""

    line: int

    def __repr__(self) -> str:
        return f"<code on line {self.line}>"


def read_config(path: Path, chain: list[Path] | None = None) -> dict[str, Any]:
    """A config file, merged over those that its `_base_` names. `chain` gathers the files that were read."""
    chain = [] if chain is None else chain
    chain.append(path)
    if len(chain) > _MOST_FILES:
        raise DeployError(f"the config {path} has over {_MOST_FILES} bases. Check `_base_` for a loop.")

    def base(name: str) -> dict[str, Any]:
        if "::" in name:
            raise DeployError(f"the config's base {name} is inside a package. Give the one that training dumped.")
        return read_config(path.parent / name, chain)

    return parse_config(read_text(path, "config", 2), base)


def parse_config(text: str, read_base: Callable[[str], dict[str, Any]] | None = None) -> dict[str, Any]:
    """The top-level assignments of literals, lists, tuples, dicts and earlier names. Other values give `Code`."""
    if len(text) > MAX_CHARACTERS:
        raise DeployError(f"its config is over the limit of {MAX_CHARACTERS:,} characters. Is it the right file?")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a Windows path in a string is an "invalid escape sequence"
            statements = ast.parse(re.sub(r"\{\{\s*(_base_[\w.]*)\s*\}\}", r"\1", text)).body
        base: dict[str, Any] = {}
        names: dict[str, Any] = {"_base_": base}
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name("_base_")], value) if read_base:
                    files = _value(value, names)
                    for file in (files,) if isinstance(files, str) else files:
                        base.update(read_base(str(file)))
                case ast.Assign(targets, value) if all(_is_place(target, names) for target in targets):
                    result = _value(value, names)
                    for target in targets:
                        owner, key = _place(target, names)
                        owner[key] = result
                case ast.Assign([ast.Name("_base_")]):  # in an embedded config, a leftover
                    pass
                case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant()):
                    pass
                case _:
                    raise DeployError(
                        f"line {statement.lineno} of its config is code, which could change any setting and is never "
                        "run. Give --config the file that training dumped in its work folder."
                    )
        names.pop("_base_")
        return _merged(base, names)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise DeployError(
            f"its config cannot be parsed ({first_line(error)}). Give the one that training dumped."
        ) from error


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.Name(name) if name in names:
            return names[name]
        case ast.Attribute() | ast.Subscript():
            owner, key = _place(node, names)
            if isinstance(owner, dict | tuple) and isinstance(key, str | int):
                with suppress(LookupError, TypeError):
                    return owner[key]  # type: ignore[index]
        case ast.List(items) | ast.Tuple(items):
            return tuple(_value(item, names) for item in items)
        case ast.Dict(keys, values) if all(keys):
            return {_value(key, names): _value(value, names) for key, value in zip(keys, values, strict=True) if key}
        case ast.Call(ast.Name("dict"), [], keywords):
            parts = [
                {word.arg: _value(word.value, names)} if word.arg else _value(word.value, names) for word in keywords
            ]
            if all(isinstance(part, dict) for part in parts):
                return {key: value for part in parts for key, value in part.items()}
    return Code(node.lineno)


def _place(node: ast.expr, names: dict[str, Any]) -> tuple[Any, Any]:
    """The container and the key that a name, an attribute or a subscript stands for."""
    match node:
        case ast.Name(name):
            return names, name
        case ast.Attribute(owner, key):
            return _value(owner, names), key
        case ast.Subscript(owner, index):
            return _value(owner, names), _value(index, names)
    return None, None


def _is_place(node: ast.expr, names: dict[str, Any]) -> bool:
    owner, key = _place(node, names)
    return isinstance(owner, dict) and isinstance(key, str | int) and (owner is not names or key != "_base_")


def _merged(base: Any, child: Any) -> Any:
    """Dicts merge key by key unless the child's says `_delete_`. Anything else replaces."""
    if not isinstance(child, dict):
        return child
    own = {key: value for key, value in child.items() if key != "_delete_"}
    if child.get("_delete_") or not isinstance(base, dict | Code):
        return own
    if isinstance(base, Code):
        return base
    return {**base, **{key: _merged(base.get(key), value) for key, value in own.items()}}
