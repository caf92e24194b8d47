"""The wheel, and the files of the container image."""

import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from megatron_patches.config.reader import presets
from tests.cluster.support import ROOT

BUILD = "from setuptools import build_meta; build_meta.build_wheel('dist')"


def test_a_wheel_built_from_the_images_files_holds_the_whole_package(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    rules = (ROOT / "docker/Dockerfile.dockerignore").read_text().split("\n")
    subprocess.run(
        ["cp", "-a", *(ROOT / rule[1:] for rule in rules if rule.startswith("!")), source], check=True
    )
    subprocess.run([sys.executable, "-c", BUILD], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)

    def files(root):
        walk = (root / "megatron_patches").walk(follow_symlinks=True)
        paths = ((folder / name).relative_to(root) for folder, _, names in walk for name in names)
        return {path for path in paths if "__pycache__" not in path.parts}

    assert files(site) == files(source)
    assert {".yaml", ".html"} <= {path.suffix for path in files(site)}
    shutil.rmtree(source)
    load = "from megatron_patches.config import *; [load_config(name) for name in reader.presets()]"
    show = f"from megatron_patches.config import reader; {load}; print(*reader.presets().values(), sep='\\n')"
    done = subprocess.run([sys.executable, "-c", show], cwd=site, capture_output=True, text=True, check=True)
    shipped = list(map(Path, done.stdout.splitlines()))
    assert [path.stem for path in shipped] == list(presets()) and shipped[0].is_relative_to(site)


def test_the_image_installs_every_dependency_but_never_torch_or_triton():
    installer = runpy.run_path(ROOT / "docker/install.py")
    resolved, alone = installer["requirements"]()
    names, pinned = set(map(installer["name_of"], resolved)), (ROOT / "constraints.txt").read_text().split()
    assert {"wandb", "omegaconf", "einops", "absl-py"} <= names <= {pin.partition("==")[0] for pin in pinned}
    assert not names & {"torch", "triton", "numpy", "megatron-core", "fla-core", "emerging-optimizers"}
    assert len(alone) == 6 and set(alone) <= set(pinned)
    assert {"torch", "numpy"} <= set(map(installer["name_of"], installer["containers_own"]()))


def test_the_dockerfile_passes_hadolint():
    hadolint = shutil.which("hadolint", path=Path(sys.executable).parent) or shutil.which("hadolint")
    if not hadolint:
        pytest.skip("needs hadolint")
    done = subprocess.run([hadolint, ROOT / "docker/Dockerfile"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
