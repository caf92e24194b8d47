"""Check the request, train what is missing, and write the results."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import Any

import torch

from megatron_patches.balancers import DEFAULT_BALANCER
from megatron_patches.balancers.lookup import REMOVED_SETTINGS
from megatron_patches.compat.patch import require_supported_megatron_installed
from megatron_patches.config import Config, load_config
from megatron_patches.config.reader import apply_overrides, canonical
from megatron_patches.data.checks import fingerprints
from megatron_patches.data.prepare import prepare
from megatron_patches.data.selection import Selection, select_data
from megatron_patches.data.sources import list_sources
from megatron_patches.errors import UserError, unknown
from megatron_patches.formats import PREPARED, STUDY, write_atomically
from megatron_patches.local_runner import Training, train_all
from megatron_patches.report.comparison import SEED, Comparison
from megatron_patches.report.page import render_page
from megatron_patches.report.table import Table
from megatron_patches.runs.store import FINISHED_FILE, load_run
from megatron_patches.study import report
from megatron_patches.study.design import (
    APART,
    BASELINE,
    CONTINUED,
    FROM_SCRATCH,
    OURS,
    STANDARD,
    Arms,
    design,
)
from megatron_patches.study.results import Results, Runs

OTHER_DATA = "other-data"
#: Ends the name of an arm that ran with a rule that a later release has changed.
EARLIER = " (earlier rule)"

#: A training by its scenario, arm and seed.
Trainings = dict[tuple[str, str, int], Training]


def run_study(
    arguments: list[str], out: Path, seeds: int, only: list[str], other: Path | None, jobs: int | None
) -> None:
    """Train the chosen arms, and report all runs so far. `arguments` are a config and overrides."""
    require_supported_megatron_installed()
    if not arguments or ("=" in arguments[0] and not Path(arguments[0]).is_file()):
        arguments = ["study-large" if _gpus(load_config("study", arguments)) else "study", *arguments]
    config = load_config(arguments[0], arguments[1:])
    _refuse_own_settings(config, arguments[1:])
    scenarios = design(config)
    wanted = _select(scenarios, only)
    data = select_data(config.data, print)
    continues = any(scenario == CONTINUED for scenario, _ in wanted)
    texts = _other_texts(other, data) if continues else []

    other_data = other if other and not texts else out / OTHER_DATA
    _claim(out, config, data, _identities(other, texts) if continues else [])
    if texts and not (other_data / PREPARED.file).exists():
        assert data.tokenizer_file is not None
        print(f"Preparing the text for continued pretraining in {other_data}", flush=True)
        prepare(texts, other_data, str(data.tokenizer_file.parent))
    trainings = _trainings(arguments, scenarios, seeds, out, other_data)
    chosen = [training for key, training in trainings.items() if key[:2] in wanted]
    train_all(chosen, jobs, _gpus(config), keep_going=True)
    _write_results(scenarios, out)
    if missing := [training.name for training in chosen if not training.is_finished]:
        raise UserError(f"The results lack {', '.join(missing)}. The same command tries these again.")


def _gpus(config: Config) -> list[str]:
    count = 0 if config.device == "cpu" else torch.cuda.device_count()
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]


def _refuse_own_settings(config: Config, overrides: list[str]) -> None:
    typed = apply_overrides({}, overrides)
    for name, is_set, instead in (
        ("balancer", "balancer" in typed or config.schedule or config.balancer != DEFAULT_BALANCER, "--only"),
        ("run.dir", "dir" in (typed.get("run") or {}), "--out"),
        ("megatron.seed", config.megatron.get("seed") is not None, "--seeds"),
    ):
        if is_set:
            raise UserError(f"The study sets {name} for each of its runs. Remove it, and use {instead}.")


def _select(scenarios: dict[str, Arms], only: list[str]) -> set[tuple[str, str]]:
    every = [(scenario, arm) for scenario, arms in scenarios.items() for arm in arms]
    names = {pair: (*pair[: 1 if pair[0] in APART else 2], "/".join(pair)) for pair in every}
    wanted = set() if only else {pair for pair in every if pair[0] not in APART}
    for argument in only:
        if not (found := {pair for pair in every if canonical(argument) in map(canonical, names[pair])}):
            raise unknown("scenario or arm", argument, dict.fromkeys(name for pair in every for name in pair))
        wanted |= found
    return wanted | ({(STANDARD, BASELINE)} if any(pair[0] == CONTINUED for pair in wanted) else set())


def _other_texts(other: Path | None, data: Selection) -> list[Path]:
    """What has to be prepared for continued pretraining; nothing if `other` is prepared already."""
    if data.tokenizer is None:
        raise UserError(
            "Continued pretraining needs the tokenizer, so `data` must come from `idbal prepare`."
        )
    if other is None:  # another domain that every installation has; `ops` is generated
        include = Path(torch.__file__).parent / "include"
        headers = (path for part in ("ATen", "c10", "torch") for path in (include / part).rglob("*.h"))
        return sorted(path for path in headers if path.parent.name != "ops")
    if not other.exists():
        raise UserError(f"--other {other} does not exist.")
    if not (other / PREPARED.file).is_file():
        return [other]
    if any(PREPARED.read(other)["tokenizer"][key] != data.tokenizer[key] for key in ("sha256", "eod_id")):
        raise UserError(
            f"{other} has another tokenizer than the study's data. Give --other its text instead."
        )
    return []


def _identities(other: Path | None, texts: list[Path]) -> list[str]:
    """What tells the data of continued pretraining from other data, wherever they are stored.

    The first is recorded. A study that release 0.2.0 began knows its text only by the second, its size.
    """
    if other is None:
        return ["torch's headers"]
    if not texts:
        return [str(PREPARED.read(other)["sha256"][:16])]
    digest, (sources,) = hashlib.sha256(), list_sources(texts)
    for source in sources:
        if source.is_pipe:
            raise UserError(f"--other {other} is a pipe, and a study reads it twice. Save it to a file.")
        with Path(source.path).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return [f"text {digest.hexdigest()[:16]}", f"{sum(source.size for source in sources):,} bytes of text"]


def _claim(out: Path, config: Config, data: Selection, other: list[str]) -> None:
    """Record the study's settings, or refuse other ones. Finished runs would not notice them."""
    settings = {f"megatron.{name}": _as_number(value) for name, value in config.megatron.items()}
    settings |= {
        "data": data.fingerprint,
        "architecture": config.architecture,
        "run.window": config.run.window,
    }
    saved = STUDY.read(out)["settings"] if (out / STUDY.file).exists() else {}
    if not saved and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists, and holds no study. Choose another --out.")
    settings["data's content"] = list(fingerprints(data.prefixes).values())
    saved.setdefault("data's content", settings["data's content"])  # release 0.2.0 recorded none
    settings["--other"] = other[0] if other and saved.get("--other") not in other else saved.get("--other")
    changed = [key for key in settings | saved if settings.get(key) != saved.get(key)]
    # A setting that no run has trained with yet, such as one that was refused, is free to change.
    if used := [
        key for key in changed if any(out.glob(f"{CONTINUED if key == '--other' else '*'}/*/*/steps.bin"))
    ]:
        raise UserError(f"{out} holds a study with another {', '.join(used)}. Choose another --out.")
    if changed:
        shutil.rmtree(out / OTHER_DATA, ignore_errors=True)
    out.mkdir(parents=True, exist_ok=True)
    STUDY.write(out, {"settings": settings})


def _as_number(value: Any) -> Any:
    """A value as a float where it is one: an override arrives as text, and YAML as a number."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return value


def _trainings(
    arguments: list[str], scenarios: dict[str, Arms], seeds: int, out: Path, other: Path
) -> Trainings:
    """List the trainings seed by seed, so that a study that is stopped early has every arm."""
    trainings: Trainings = {}
    for seed in range(1, seeds + 1):
        for scenario, arms in scenarios.items():
            for arm, overrides in arms.items():
                name, start = f"{scenario}/{arm}/seed{seed}", None
                own = [*arguments, *overrides, f"megatron.seed={seed}", f"wandb.name={name}"]
                if scenario == CONTINUED:
                    start = trainings[STANDARD, BASELINE, seed]
                    own += [
                        f"data={other.absolute()}",
                        f"megatron.pretrained_checkpoint={start.folder.absolute()}",
                    ]
                training = trainings[scenario, arm, seed] = Training(name, own, out / name, start)
                if arm == OURS and scenario in FROM_SCRATCH:
                    training.module = ("megatron_patches.study.limit",)
    return trainings


def _write_results(scenarios: dict[str, Arms], out: Path) -> None:
    """Report every finished run, also of arms that only an earlier release had."""
    runs: Runs = {}
    for scenario, arms in scenarios.items():
        for arm in dict.fromkeys([*arms, *sorted(folder.name for folder in out.glob(f"{scenario}/*/"))]):
            for marker in sorted((out / scenario / arm).glob(f"seed*/{FINISHED_FILE}")):
                run = load_run(marker.parent)
                settings = run.info["settings"]
                removed = (f"balancer.{name}" for name in REMOVED_SETTINGS.get(settings["balancer"], ()))
                name = arm + EARLIER * any(key in settings for key in removed)
                runs.setdefault(scenario, {}).setdefault(name, {})[settings[SEED]] = run
    if not runs:
        return
    results = Results(runs)
    text = report.tables(results)
    if any(arm.endswith(EARLIER) for arms in runs.values() for arm in arms):
        text += (
            f"\nRuns marked{EARLIER} are judged against no target. For today's rule, choose another --out.\n"
        )
    write_atomically(out / "results.md", text.encode())
    write_atomically(out / "maxvio.png", report.render_plot(results))
    for scenario, finished in runs.items():
        comparison = Comparison([run.folder for seeds in finished.values() for run in seeds.values()])
        write_atomically(out / f"{scenario}.html", render_page(comparison, Table(comparison)).encode())
    print(f"{text}\nTables, plot and a report for each scenario: {out.absolute()}")
