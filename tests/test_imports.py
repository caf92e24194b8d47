"""Imports point one way, toward `balancers/`, and nothing outside it depends on a concrete rule."""

import ast

import pytest

from megatron_patches.balancers import BALANCERS
from tests.cluster.support import ROOT

PACKAGE = "megatron_patches"
#: A part may import only those on earlier lines.
LAYERS = """
    errors tallies processes progress locks formats atomic_dir
    hardware kernels data
    balancers
    balancing config compat
    runs
    metrics checkpoint
    loggers report megatron_args local_runner
    model integrations
    export
    hooks optimizer
    train
    plan importer inspection study demo
    check
    cli
"""
LAYER = {part: number for number, line in enumerate(LAYERS.split("\n")) for part in line.split()}
BASE = LAYER["errors"]
WITHOUT_MEGATRON = (
    "balancers",
    "balancing",
    "kernels",
    "data",
    "config",
    "runs",
    "metrics",
    "loggers",
    "report",
)


def imports(pattern):
    """Each file that matches, with every dotted name that it imports, also inside functions."""
    for file in sorted(ROOT.glob(pattern)):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((file.relative_to(ROOT), (prefix + name.name).split(".")) for name in node.names)


def part_of(file):
    return file.parts[1].removesuffix(".py")


def test_no_import_points_upward():
    upward = {
        f"{file} imports {name[1]}"
        for file, name in imports(f"{PACKAGE}/**/*.py")
        if name[0] == PACKAGE and name[1:] and "__" not in (part_of(file)[:2], name[1][:2])
        if name[1] != part_of(file) and BASE != LAYER[name[1]] >= LAYER[part_of(file)]
    }
    assert not upward


@pytest.mark.parametrize("part", ["hooks", "integrations"])
def test_adapters_know_the_run_folder_only_through_the_log(part):
    assert not [file for file, name in imports(f"{PACKAGE}/{part}/**/*.py") if name[:2] == [PACKAGE, "runs"]]


@pytest.mark.parametrize("part", WITHOUT_MEGATRON)
def test_the_core_names_no_megatron(part):
    assert not [file for file, name in imports(f"{PACKAGE}/{part}/**/*.py") if name[0] == "megatron"]


def test_only_balancers_import_a_concrete_rule():
    rules = {rule.__name__ for rule in BALANCERS.values()}
    found = [file for file, name in imports(f"{PACKAGE}/**/*.py") if name[-1] in rules]
    assert found and {part_of(file) for file in found} == {"balancers"}


@pytest.mark.parametrize("folder", ["scripts", "benchmarks"])
def test_tools_import_no_tests(folder):
    assert not [file for file, name in imports(f"{folder}/*.py") if name[0] == "tests"]
