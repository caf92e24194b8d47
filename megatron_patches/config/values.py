"""Convert what the user typed into the type that a setting takes."""

import math
import re
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from megatron_patches.config.reader import canonical
from megatron_patches.errors import UserError, unknown

_BOOLEANS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


def convert(value: Any, kind: Any, key: str) -> Any:
    """`value` as a `kind`: a scalar type, a Literal, an optional, a list, a tuple or a dataclass."""
    origin, options = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin in (UnionType, Union):
        return None if value is None else convert(value, next(o for o in options if o is not NoneType), key)
    if origin is list:
        items = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
        return [convert(item, options[0], key) for item in items]
    if origin is tuple:
        items = convert(value, list[Any], key)
        kinds = options[:1] * len(items) if ... in options else options
        if len(items) != len(kinds):
            raise UserError(f"{key} takes {len(kinds)} values, got {len(items)}.")
        return tuple(convert(item, each, key) for item, each in zip(items, kinds, strict=True))
    if origin is dict:
        return _mapping(value, key)
    if isinstance(kind, type) and is_dataclass(kind):
        return build(kind, value, key)
    if value is None or isinstance(value, dict | list):
        raise UserError(f"{key} takes a single value, got {'nothing' if value is None else 'several'}.")
    if origin is Literal:
        return choose(value, options, key)
    if kind is bool:
        if canonical(value) not in _BOOLEANS:
            raise UserError(f"{key} must be true or false, got '{value}'.")
        return _BOOLEANS[canonical(value)]
    if kind is not str:
        return _number(value, kind, key)
    if isinstance(value, bool):
        raise UserError(f"{key} takes text, but YAML read its value as {value}. Put it in quotes.")
    return str(value)


def choose(value: Any, options: Any, key: str) -> Any:
    by_name = {canonical(option): option for option in options}
    if canonical(value) not in by_name:
        raise unknown(f"value for {key}:", str(value), map(str, options))
    return by_name[canonical(value)]


def build(cls: type, tree: Any, key: str, also_known: tuple[str, ...] = ()) -> Any:
    """The dataclass `cls` from a mapping. Its `__post_init__` raises ValueError("<field> must ...")."""
    prefix = f"{key}." if key else ""
    hints = get_type_hints(cls)
    known = {field.name: field for field in fields(cls)}
    spellings = {canonical(name): name for name in known} | {name: name for name in known}
    tree = {spellings.get(name, name): value for name, value in _mapping(tree, key).items()}
    for name in tree:
        if name not in known:
            raise unknown("key", name, [*known, *also_known], prefix=prefix)
    for name, field in known.items():
        if name not in tree and field.default is MISSING and field.default_factory is MISSING:
            raise UserError(f"{prefix}{name} is missing.")
    values = {name: convert(value, hints[name], prefix + name) for name, value in tree.items()}
    try:
        return cls(**values)
    except ValueError as error:
        raise UserError(f"{prefix}{error}.") from None


def _mapping(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise UserError(f"{key} takes a mapping of settings, not a single value or a list.")
    return value or {}


def _number(value: Any, kind: type, key: str) -> int | float:
    if kind is int and re.fullmatch(r"[-+]?\d{1,30}", str(value).strip()):
        return int(value)  # exact, also beyond a float's 53 bits
    try:
        number = float(str(value))
    except ValueError:
        raise UserError(f"{key} must be a number, got '{value}'.") from None
    if not math.isfinite(number):
        raise UserError(f"{key} must be finite, got {value}.")
    if kind is int and not number.is_integer():
        raise UserError(f"{key} must be a whole number, got {value}.")
    return kind(number)
