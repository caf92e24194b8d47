"""Read YAML into one plain mapping: presets, `extends` and command-line overrides."""

import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megatron_patches.balancers import DEFAULT_BALANCER
from megatron_patches.balancers.lookup import REMOVED_SETTINGS
from megatron_patches.config.families import MODEL_DIR
from megatron_patches.errors import UserError, unknown
from megatron_patches.formats import CONFIG_FILE, IMPORTED, RUN

PRESET_DIR = Path(__file__).parent.parent / "configs"
MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_NODES = 50_000  # with aliases expanded
MAX_FILES = 64  # read through `extends`
#: Megatron's flags that say where a run's first job starts, and how it reads that checkpoint.
START_FLAGS = (
    *("load", "pretrained_checkpoint"),
    *("ckpt_step", "finetune", "no_load_optim", "no_load_rng", "override_ckpt_iteration"),
)

# YAML 1.1 reads 030000 as 12288, and 1:30 as 90.
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?(0_*[0-9][0-9_]*|[0-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?)")
# Megatron's way to write a list of layers, as in [0]+[1]*60.
_LAYER_PATTERN = re.compile(r"\[[\d, ]*\] *[+*][\d, \[\]()+*]*")

Tree = dict[str, Any]


def presets() -> dict[str, Path]:
    files = *PRESET_DIR.rglob("*.yaml"), *MODEL_DIR.glob("*/sizes/*.yaml")
    return {path.stem: path for path in sorted(files)}


def canonical(name: object) -> str:
    """Normalise a key or a choice: letter case is ignored, and a dash is an underscore."""
    return str(name).strip().lower().lstrip("-").replace("-", "_")


def read_tree(source: str | Path, overrides: Iterable[str] = ()) -> Tree:
    """The file or preset `source` with all that it extends, then the overrides."""
    return apply_overrides(_read_file(locate(str(source), Path()), (), []), overrides)


def apply_overrides(tree: Tree, overrides: Iterable[str]) -> Tree:
    """Apply `key=value` arguments to a mapping.

    Their order matters only for the same key: `balancer.rate=1 balancer=sign` keeps the rate.
    """
    update: Tree = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise UserError(f"The override '{key[:40]}' is not of the form key=value, as in balancer.kd=0.")
        if canonical(key) == "extends":
            raise UserError("'extends' only works inside a YAML file.")
        if not text.strip() and canonical(key).startswith("megatron."):  # often an unset shell variable
            raise UserError(f"The override {key}= has no value. For Megatron's default, write {key}=null.")
        # Only lists, mappings and null need YAML. Other text is converted by the setting that takes
        # it, so a name such as `007`, `no` or `run #1` stays as typed.
        structured = text.lstrip().startswith(("[", "{")) or text.lower() in ("", "null")
        structured = structured and not _LAYER_PATTERN.fullmatch(text)
        value: Any = _parse(f"value: {text}".encode(), key)["value"] if structured else text
        for part in reversed(key.split(".", MAX_DEPTH)):
            value = {part: value}
        update = _merge_mappings(update, _normalise(value, f"the override of {key}"))
    return merge(tree, update)


def merge(base: Tree, update: Tree) -> Tree:
    """`update` over `base`. Another balancer starts from its own defaults."""
    old, new = (_merge_mappings({}, tree).get("balancer", {}) for tree in (base, update))
    if "name" in new and canonical(new["name"]) != canonical(old.get("name", DEFAULT_BALANCER.name)):
        base = {key: value for key, value in base.items() if key != "balancer"}
    return _merge_mappings(base, update)


def _merge_mappings(base: Tree, update: Tree) -> Tree:
    """Merge recursively, with later keys last. An empty section changes nothing."""
    merged = dict(base)
    for key, value in update.items():
        if key == "balancer":
            value = value if isinstance(value, dict) else {"name": value}
            if value.get("name", "") is None:
                raise UserError("balancer has no value. To train without one, write balancer=none.")
        old = merged.pop(key, None)
        if isinstance(old, dict) and isinstance(value, dict | None):
            value = _merge_mappings(old, value or {})
        merged[key] = value
    return merged


def locate(name: str, beside: Path, exclude: Path | None = None) -> Path:
    """A file relative to `beside`, or else a preset, or else the config of a run folder.

    `exclude` lets tiny.yaml extend the preset `tiny`.
    """
    for path in (beside / Path(name).expanduser(), beside / f"{name}.yaml"):
        if path.is_file() and (path.resolve() != exclude or path.name == Path(name).name):
            return path.resolve()
    shipped = {canonical(stem): path for stem, path in presets().items()}
    if canonical(name) in shipped:
        return shipped[canonical(name)].resolve()
    if is_runs_config(saved := beside / Path(name).expanduser() / CONFIG_FILE):
        return saved.resolve()
    if (beside / name).is_dir():
        raise UserError(f"{beside / name} is a folder without a run. Name a config file or a preset.")
    if "/" in name or name.lower().endswith((".yaml", ".yml")):
        raise UserError(f"The config file {beside / name} does not exist.")
    raise unknown("preset", name, presets())


def is_runs_config(path: Path) -> bool:
    return path.name == CONFIG_FILE and path.is_file() and path.with_name(RUN.file).is_file()


def saved_folder(folder: Path) -> str | None:
    """The `run.dir` that a run folder's last job was given. The folder may have moved since."""
    return _run_dir(_read_one(folder / CONFIG_FILE)) if is_runs_config(folder / CONFIG_FILE) else None


def _run_dir(tree: Tree) -> str | None:
    return tree["run"].get("dir") if isinstance(tree.get("run"), dict) else None


def _where_it_is(tree: Tree, folder: Path) -> Tree:
    """A config in a run folder means that folder, with all that lies in it, wherever it is now.

    So does the checkpoint `.` in the folder of an imported model.
    """
    new = str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder)
    flags = tree["megatron"] if isinstance(tree.get("megatron"), dict) else {}
    if flags.get("pretrained_checkpoint") == "." and (folder / IMPORTED.file).is_file():
        flags["pretrained_checkpoint"] = str(folder)
    if not (old := _run_dir(tree)) or old != saved_folder(folder):
        return tree

    def moved(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: value if key in START_FLAGS else moved(value) for key, value in node.items()}
        if isinstance(node, list):
            return list(map(moved, node))
        return new + node[len(old) :] if isinstance(node, str) and node.startswith(f"{old}/") else node

    return moved(tree) | {"run": tree["run"] | {"dir": new}}


def _read_one(path: Path) -> Tree:
    with path.open("rb") as file:
        return _normalise(_parse(file.read(MAX_BYTES + 1), str(path)), str(path))


def _read_file(path: Path, chain: tuple[Path, ...], opened: list[Path]) -> Tree:
    if path in chain:
        raise UserError("'extends' forms a cycle: " + " -> ".join(p.name for p in (*chain, path)))
    opened.append(path)
    if len(opened) > MAX_FILES:
        raise UserError(f"'extends' reads more than {MAX_FILES} files.")
    own = _where_it_is(_read_one(path), path.parent)
    if is_runs_config(path) and isinstance(rule := own.get("balancer"), dict):
        for name in REMOVED_SETTINGS.get(str(rule.get("name")), ()):
            rule.pop(name, None)
    parents = own.pop("extends", None) or []
    tree: Tree = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str):
            raise UserError(f"{path}: 'extends' takes a preset name, a path, or a list of them.")
        tree = merge(tree, _read_file(locate(parent, path.parent, path), (*chain, path), opened))
    return merge(tree, own)


def _parse(data: bytes, where: str) -> Tree:
    if len(data) > MAX_BYTES:
        raise UserError(f"{where} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    try:
        _check_limits(data, where)
        tree = OmegaConf.to_container(OmegaConf.load(io.BytesIO(data), max_yaml_expanded_nodes=MAX_NODES))
    except yaml.MarkedYAMLError as error:
        # Without the parser's excerpt of the line, which could hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: {str(error.problem).split('. See ')[0]}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError, RecursionError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(f"{where} is not a YAML config: {str(error).splitlines()[0]}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{where} must hold a mapping such as 'balancer: id', not a list.")
    return {str(key): value for key, value in tree.items()}


def _check_limits(data: bytes, where: str) -> None:
    depth = 0
    for nodes, event in enumerate(yaml.parse(data)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if (
            isinstance(event, yaml.ScalarEvent)
            and not event.style
            and _OCTAL_OR_BASE_60.fullmatch(event.value)
        ):
            line = event.start_mark.line + 1  # type: ignore[union-attr]
            raise UserError(f"{where}, line {line}: YAML would misread {event.value[:20]}. Put it in quotes.")
        if nodes == 2 and isinstance(event, yaml.ScalarEvent) and event.value:  # perhaps a file with a key
            raise UserError(f"{where} must hold a mapping such as 'balancer: id', not plain text.")
        if depth > MAX_DEPTH:
            raise UserError(f"{where} is nested deeper than the limit of {MAX_DEPTH} levels.")
        if nodes > MAX_NODES:
            raise UserError(f"{where} has more than the limit of {MAX_NODES} values.")


def _normalise(node: Any, where: str, path: str = "") -> Any:
    if isinstance(node, list):
        return [_normalise(item, where, path) for item in node]
    if isinstance(node, str) and re.search(r"\$\{.*\}", node):
        # Resolving ${oc.env:...} would copy the environment, API keys included, into saved configs.
        raise UserError(f"{where}: {path[:-1]} uses ${{...}}, which is not expanded. Pass it as an override.")
    if not isinstance(node, dict):
        return node
    tree: Tree = {}
    for key, value in node.items():
        name = canonical(key)
        if name in tree:
            raise UserError(f"{where}: duplicate key '{path}{name}'.")
        tree[name] = _normalise(value, where, f"{path}{name}.")
    return tree
