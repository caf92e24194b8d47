"""compat/private_names.py is complete, and the installed libraries still have and use each of its names."""

import ast
import collections
import functools
import importlib
import inspect
import pkgutil
import re

import pytest
from megatron.training.callbacks import Callback

from megatron_patches.compat.private_names import ATTRIBUTES, OVERRIDDEN, USED
from tests.cluster.support import ROOT

#: Documented, despite their underscore: a named tuple's, and `os._exit`.
PUBLIC = {*vars(collections.namedtuple("Any", [])), "_exit"}
#: Every module has these, and every caller would fail without them.
PROTOCOL = {"forward", "sharded_state_dict", "build_model"}


def entries(table):
    return [(owner, name) for owner, names in table.items() for name in names]


@functools.cache
def source_of(owner):
    """For a class, that of the modules of all its bases."""
    found = pkgutil.resolve_name(owner)
    modules = {inspect.getmodule(base) for base in found.__mro__[:-1]} if inspect.isclass(found) else {found}
    return "\n".join(map(inspect.getsource, modules))


@functools.cache
def our_nodes():
    files = ROOT.glob("megatron_patches/**/*.py")
    return [(file, node) for file in files for node in ast.walk(ast.parse(file.read_bytes()))]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC


@pytest.mark.parametrize(("owner", "name"), entries(USED))
def test_a_name_that_we_use_exists(owner, name):
    found = pkgutil.resolve_name(owner)
    assert hasattr(found, name) or f"self.{name} = " in source_of(owner)


@pytest.mark.parametrize(("owner", "name"), entries(OVERRIDDEN))
def test_a_method_that_we_override_is_still_called(owner, name):
    assert callable(getattr(pkgutil.resolve_name(owner), name))
    assert re.search(rf"\.{name}\b", source_of(owner))


@pytest.mark.parametrize(("owner", "name"), entries(ATTRIBUTES))
def test_an_attribute_that_we_rely_on_is_still_read(owner, name):
    assert re.search(rf'self\.{name}\b(?! = )|"{name}"', source_of(owner))


def test_every_private_name_in_our_source_is_ours_or_listed():
    defined, used = set(), set()
    for _, node in our_nodes():
        match node:
            case ast.FunctionDef(name=name) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(ast.Name("self"), name) if is_private(name):
                used.add(f"self.{name}")
            case ast.Attribute(attr=name) | ast.alias(name=name):
                used |= set(name.split("."))
            case ast.ImportFrom(module=name):
                used |= set(name.split("."))
            case ast.Call(
                ast.Name("around" | "replace" | "replaced" | "getattr" | "hasattr"),
                [_, ast.Constant(str(name)), *_],
            ):
                used.add(name)
    inherited = {name.removeprefix("self.") for name in used if name.startswith("self.")} - defined
    listed = {name for table in (USED, OVERRIDDEN, ATTRIBUTES) for _, name in entries(table)}
    assert set(filter(is_private, used | inherited)) <= listed
    assert {name for _, name in entries(USED)} <= used | inherited


def our_subclasses():
    """Those of Megatron's classes, which are all at the top of their modules."""
    for part in ("model", "train", "hooks", "integrations", "compat"):
        for file in ROOT.glob(f"megatron_patches/{part}/**/*.py"):
            module = importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts))
            for found in filter(inspect.isclass, vars(module).values()):
                bases = [base for base in found.__mro__ if base.__module__.startswith("megatron.")]
                if found.__module__ == module.__name__ and bases:
                    yield found, bases


def test_every_override_is_listed_and_every_event_exists():
    overrides = 0
    for ours, bases in our_subclasses():
        listed = {
            name for owner, name in entries(OVERRIDDEN) if issubclass(ours, pkgutil.resolve_name(owner))
        }
        for name in (name for name, value in vars(ours).items() if callable(value) and "__" not in name):
            if issubclass(ours, Callback) and name.startswith("on_"):
                assert hasattr(Callback, name), f"{ours.__name__}.{name}"
            elif any(hasattr(base, name) for base in bases) and name not in PROTOCOL:
                assert name in listed, f"{ours.__name__}.{name}"
                overrides += 1
    assert overrides >= 9
