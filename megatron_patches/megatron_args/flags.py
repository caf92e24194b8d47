"""Translate between `megatron:` keys and Megatron's command line, using Megatron's own parser."""

import argparse
import functools
import json
import re
from collections import defaultdict
from enum import Enum
from typing import Any

from megatron.core.config import set_experimental_flag
from megatron.training import checkpointing, global_vars
from megatron.training.arguments import add_megatron_arguments, parse_args, validate_args

from megatron_patches.config.reader import canonical
from megatron_patches.config.values import choose, convert
from megatron_patches.errors import UserError, unknown
from megatron_patches.megatron_args import stages

#: Megatron's name for an argument (its argparse `dest`), and the value.
Flags = dict[str, Any]
MAX_SKIPPED_STEPS = 20_000


@functools.cache
def _actions() -> dict[str, list[argparse.Action]]:
    by_dest = defaultdict(list)
    for action in add_megatron_arguments(argparse.ArgumentParser(add_help=False))._actions:
        by_dest[action.dest].append(action)
    return dict(by_dest)


@functools.cache
def _spellings() -> dict[str, tuple[argparse.Action, str | None]]:
    """Each accepted key: an option such as `no_rope_fusion`, or a dest such as `apply_rope_fusion`."""
    actions = [action for group in _actions().values() for action in group]
    options = {canonical(option): (action, option) for action in actions for option in action.option_strings}
    return options | {canonical(dest): (group[0], None) for dest, group in _actions().items()}


def read_flags(settings: dict[str, Any]) -> Flags:
    """The user's `megatron:` mapping, by dest and with typed values. Null restores Megatron's default."""
    flags = {}
    for key, value in settings.items():
        if (key := canonical(key)) not in _spellings():
            raise unknown("Megatron flag", key, _spellings(), prefix="megatron.")
        action, option = _spellings()[key]
        if value is not None and action.nargs == 0:
            value = convert(value, bool, f"megatron.{key}")
            value = value if option is None else value == _sets(action, option)
        elif value is not None and action.dest == "iterations_to_skip":
            value = _steps(value, f"megatron.{key}")
        elif value is not None and not stages.is_split(action.dest, value):
            value = _typed(action, value, f"megatron.{key}")
        flags[action.dest] = value
    return flags


def with_defaults(flags: Flags) -> argparse.Namespace:
    """The flags as Megatron would parse them, before its checks derive other values."""
    given = {dest: value for dest, value in flags.items() if value is not None}
    return argparse.Namespace(**{dest: group[0].default for dest, group in _actions().items()} | given)


def is_flag(name: str) -> bool:
    return name in _actions()


def default_of(name: str) -> Any:
    return plain(_actions()[name][0].default) if is_flag(name) else None


def is_default(name: str, value: Any) -> bool:
    """A switch that is unset by default counts as off."""
    default = default_of(name)
    return value is None or plain(value) == default or (value is False and default is None)


def plain(value: Any) -> Any:
    """An argument's value as JSON holds it."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, bool | int | float | str | None):
        return value
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


def parse(flags: Flags, ranks: int | None = None, defaults: Flags | None = None) -> argparse.Namespace:
    """Make Megatron's checked, global arguments. With `ranks`, as the first rank of a job of that size.

    These are the steps of `parse_and_validate_args`, which only reads `sys.argv` and the environment.
    """

    def with_our_command_line(parser: Any) -> Any:
        parser.set_defaults(**defaults or {})
        parser.parse_args = functools.partial(parser.parse_args, command_line(flags))
        return parser

    args = parse_args(with_our_command_line)
    if ranks is not None:
        args.rank, args.local_rank, args.world_size = 0, 0, ranks
    if args.use_checkpoint_args:
        if not (args.load or args.pretrained_checkpoint):
            raise UserError("megatron.use_checkpoint_args needs megatron.load or pretrained_checkpoint.")
        for source in ("pretrained_checkpoint", "load"):
            checkpointing.load_args_from_checkpoint(args, load_arg=source)
    global_vars.set_args(validate_args(args))
    set_experimental_flag(args.enable_experimental)
    return args


def command_line(flags: Flags) -> list[str]:
    arguments = []
    for dest, value in flags.items():
        action = _actions()[dest][0]
        if value is None:
            continue
        if action.nargs == 0:
            options = [o for a in _actions()[dest] for o in a.option_strings if _sets(a, o) == value]
            arguments += options[:1] if value != action.default else []
        elif isinstance(value, list):
            arguments += [action.option_strings[0], *map(str, value)]
        else:
            arguments.append(f"{action.option_strings[0]}={value}")
    return arguments


def _sets(action: argparse.Action, option: str) -> bool:
    """The value that a switch gives its dest."""
    if isinstance(action, argparse.BooleanOptionalAction):
        return not option.startswith("--no-")
    return bool(action.const)


def _steps(value: Any, key: str) -> list[int]:
    """Step numbers, from numbers and ranges such as `4100-4300`, in a list or between commas."""
    steps: list[int] = []
    for part in re.split(
        r"[,\s]+", ",".join(map(str, value if isinstance(value, list) else [value])).strip()
    ):
        first, dash, last = part.partition("-")
        ends = [convert(end, int, key) for end in (first, last if dash else first)] if first else [0, 0]
        if part and not 1 <= ends[0] <= ends[1]:
            raise UserError(f"{key} takes steps from 1 and rising ranges, as in 17,4100-4300; got '{part}'.")
        if len(steps) + ends[1] - ends[0] >= MAX_SKIPPED_STEPS:
            raise UserError(f"{key} has more than the limit of {MAX_SKIPPED_STEPS:,} steps.")
        steps += range(ends[0], ends[1] + 1) if part else ()
    return steps


def _typed(action: argparse.Action, value: Any, key: str) -> Any:
    if action.nargs is None:
        # A list is the text of one argument here: a layer pattern, JSON, or parts between commas.
        if action.type is json.loads and isinstance(value, dict | list):
            value = json.dumps(value)
        elif isinstance(value, list) and action.dest in ("split", "window_size"):
            value = ",".join(map(str, value))
        elif isinstance(value, list) and action.type not in (int, float, str, None):
            value = f"[{','.join(map(str, value))}]"
        elif action.type is bool:  # Megatron's parser takes any text but the empty one for true
            return "true" if value != "" and convert(value, bool, key) else ""
        return _typed_item(action, value, key)
    items = [_typed_item(action, item, key) for item in (value if isinstance(value, list) else [value])]
    if (isinstance(action.nargs, int) and len(items) != action.nargs) or (action.nargs == "+" and not items):
        raise UserError(f"{key} takes {'one or more' if action.nargs == '+' else action.nargs} values.")
    return items


def _typed_item(action: argparse.Action, value: Any, key: str) -> Any:
    item = convert(value, action.type if action.type in (int, float) else str, key)
    if action.choices:
        return choose(item, [c.name if isinstance(c, Enum) else c for c in action.choices], key)
    if callable(action.type) and action.type not in (int, float, str):
        try:
            action.type(item)
        except Exception:  # Megatron's converters raise whatever their input provokes
            raise UserError(f"{key}: Megatron does not accept '{item}'.") from None
    return item
