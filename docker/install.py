"""Install id-balancing into a Python that already has its own torch, as NVIDIA's containers do.

    python docker/install.py dependencies
    python docker/install.py package

What is installed stays wherever it is new enough, because Transformer Engine and Apex were built against
it. What is missing or too old is installed at its version in constraints.txt.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable
from importlib.metadata import distributions
from itertools import chain
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
#: Never installed or replaced. A container's builds have other versions, and sometimes other names.
THE_CONTAINERS_OWN = re.compile(r"(py)?torch(-triton)?|triton|numpy|apex|(nvidia|cuda|transformer-engine).*")
#: These ask for torch or Triton by name, so pip must not look at their requirements.
WITHOUT_REQUIREMENTS = {
    "megatron-core": ["packaging>=24.2"],
    "emerging-optimizers": ["absl-py"],
    "fla-core": ["einops"],
    "flash-qla": [],
    "tilelang": [
        "apache-tvm-ffi>=0.1.11,<0.1.13",
        "z3-solver>=4.13,<4.15.5",
        "cloudpickle",
        "ml-dtypes",
        "psutil",
        "tqdm",
    ],
    "torch-c-dlpack-ext": [],
}
#: What Megatron needs for `async_save`; it replaces the container's. Nothing is built against it, and of its
#: requirements saving uses only psutil. Its wheels need glibc 2.39, so pyproject.toml cannot ask for it.
ASYNC_SAVE = "nvidia-resiliency-ext==0.7.1"
#: For the tests that only run where Transformer Engine is.
TEST_TOOLS = ["pytest", "pytest-xdist", "hypothesis"]


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def pinned(names: set[str]) -> list[str]:
    return [pin for pin in (ROOT / "constraints.txt").read_text().split() if name_of(pin) in names]


def requirements() -> tuple[list[str], list[str]]:
    """Those that pip may resolve, and those to install on their own."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    resolved = [*TEST_TOOLS, "psutil", *chain(*WITHOUT_REQUIREMENTS.values())]
    for requirement in project["dependencies"]:
        if (name := name_of(requirement)) not in WITHOUT_REQUIREMENTS and not THE_CONTAINERS_OWN.fullmatch(
            name
        ):
            resolved.append(requirement)
    # Pinned: of the releases of megatron-core that we allow, only one trains.
    return resolved, pinned(set(WITHOUT_REQUIREMENTS))


def containers_own() -> set[str]:
    installed = (f"{package.name}=={package.version}" for package in distributions())
    own = (pin for pin in installed if THE_CONTAINERS_OWN.fullmatch(name_of(pin)))
    return {pin for pin in own if name_of(pin) != name_of(ASYNC_SAVE)}


def pip_install(*arguments: str, constraints: Iterable[str] = ()) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        file.write("\n".join(constraints))
        file.flush()
        # NVIDIA's PIP_CONSTRAINT would forbid upgrading any package that is too old.
        environment = os.environ | {"PIP_CONSTRAINT": os.devnull}
        command = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--constraint", file.name]
        subprocess.run([*command, *arguments], env=environment, check=True)


def install_dependencies() -> None:
    kept, (resolved, alone) = containers_own(), requirements()
    if "torch" not in map(name_of, kept):
        sys.exit("This Python has no torch. Outside a container, use `make install`.")
    with tempfile.NamedTemporaryFile(suffix=".json") as report:
        pip_install("--dry-run", "--quiet", "--report", report.name, *resolved, constraints=kept)
        changed = {name_of(item["metadata"]["name"]) for item in json.load(report)["install"]}
    pip_install(*resolved, constraints=[*kept, *pinned(changed)])
    pip_install("--no-deps", *alone, ASYNC_SAVE)
    if replaced := kept - containers_own():
        sys.exit(f"pip replaced the container's own {', '.join(sorted(replaced))}.")


def install_package() -> None:
    pip_install("--no-deps", str(ROOT))
    # A build has no GPU, so this stops short of importing Megatron and Transformer Engine.
    for check in (
        ["-m", "megatron_patches", "--help"],
        ["-c", "import megatron_patches.data.prepare, wandb"],
        ["-c", "import nvidia_resiliency_ext.checkpointing.async_ckpt.state_dict_saver, psutil"],
    ):
        subprocess.run([sys.executable, "-I", *check], check=True)


if __name__ == "__main__":
    steps = {"dependencies": install_dependencies, "package": install_package}
    steps.get(" ".join(sys.argv[1:]), lambda: sys.exit(__doc__))()
