"""Checking the types in a manifest. Its checksum shows only that it has not been altered.

A schema is one of:
- a type, or a string that must be there as it is;
- a tuple of alternatives;
- `[schema]`, for a list;
- `{str: schema}`, for a dict with any names;
- `{"name": schema, "optional?": schema}`, for a record, which may have further fields.
"""

import reprlib
from typing import Any

from pmt.files import tree
from pmt.store.init import Init

NULL = type(None)
NUMBER = int, float
FILES = {str: {"bytes": int, "crc32": int}}
BASE = NULL, {"path": str, "checksum": str}

_INIT = {
    "distribution": ("constant", "uniform", "normal"),
    "shift": (*NUMBER, bool),
    "scale": NUMBER,
    "seed": int,
}


def check(value: Any, schema: Any, where: str = "") -> Any:
    """Give the value, or raise a `TypeError` that names the first field which does not fit."""
    for option in schema if isinstance(schema, tuple) else (schema,):
        if _is_of_kind(value, option):
            _check_parts(value, option, where)
            return value
    raise TypeError(f"the field '{where}' cannot be {reprlib.repr(value)}")


def _is_of_kind(value: Any, schema: Any) -> bool:
    if isinstance(schema, str):
        return bool(value == schema)
    kind = schema if isinstance(schema, type) else type(schema)
    return isinstance(value, kind) and not (kind is int and isinstance(value, bool))


def _check_parts(value: Any, schema: Any, where: str) -> None:
    prefix = where and f"{where}."
    if isinstance(schema, list):
        for number, item in enumerate(value):
            check(item, schema[0], f"{prefix}{number}")
    elif isinstance(schema, dict) and str in schema:
        for name, item in value.items():
            check(name, str, where)
            check(item, schema[str], prefix + name)
    elif isinstance(schema, dict):
        for field, own in schema.items():
            if (name := field.removesuffix("?")) in value:
                check(value[name], own, prefix + name)
            elif name == field:
                raise TypeError(f"the field '{prefix}{name}' is missing")


def decode_init(node: Any) -> Init:
    return Init(**check(tree.decode(node), _INIT, "init"))
