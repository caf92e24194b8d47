"""Whole steps of `idbal train`: one rank's share of a 64-GPU job, on one card.

python -m benchmarks.step                        # Small at top-3: kernels auto and fused, and release 0.2.0
python -m benchmarks.step all                    # also small-top10, medium and qwen3.5-35b-a3b
python -m benchmarks.step --balancers            # each balancer beside id
python -m benchmarks.step --profile runs/profile # also a trace and a table of kernels for each job
python -m benchmarks.step all --shrink           # a rehearsal, on a CPU too
python -m benchmarks.step tiny --ranks 1 --micro-batches 4 --kernels auto megatron   # any config, alone
python -m benchmarks.step slice --ranks 1 --micro-batches 2 --kernels auto megatron  # four layers of Small

The job's last rank runs, with its share of the experts and of AdamW's state, and writes the metrics. The
other ranks are pretended, so a transfer is a copy on the card or nothing. Of a pipeline it is the last
stage, which never waits. TFLOP/s is Megatron's count for the whole job, over its ranks. A row is the median
of three steps.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.step.models import MODELS, SHALLOW, SHRUNK, SLICE
from megatron_patches.balancers.lookup import BALANCERS

ROOT = Path(__file__).resolve().parents[2]
RELEASE_0_2_0, H100_PEAK = "6cd624e", 989e12
COLUMNS = "Model", "Job", "Micro-batches", "Step s", "CPU s", "Tokens/s", "TFLOP/s", "MFU", "Peak GiB", "Loss"


def run(request):
    """A row for each number of micro-batches, from a process of its own. None if the job fails."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "request.json").write_text(json.dumps(request))
        command = [sys.executable, "-m", "benchmarks.step.rank", folder]
        # A job's own cache would go with its folder.
        env = {"IDBAL_CACHE_DIR": str(ROOT / "runs" / "compile-cache")} | os.environ
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        if not Path(folder, "result.json").exists():
            logs = "".join(log.read_text()[-3000:] for log in Path(folder).glob("run/logs/*.log"))
            print(f"{request['arguments']} failed:\n{logs}{done.stdout}{done.stderr}", file=sys.stderr)
            return None
        result = json.loads(Path(folder, "result.json").read_text())
    if result["tree"] != request["tree"]:
        sys.exit(f"The job ran {result['tree']}, not {request['tree']}.")
    return result["rows"]


def jobs(model, options, older):
    """The requests for one model, by name. The others are compared with the first."""
    arguments = (MODELS | {"slice": SLICE}).get(model, [model])
    arguments = [*arguments, *SHRUNK * options.shrink, *SHALLOW * options.warm_up, *options.overrides]
    common = {"ranks": options.ranks, "micro_batches": sorted(set(options.micro_batches))}

    def request(name, tree, *more):
        stem = options.profile and str(options.profile.resolve() / f"{Path(model).stem}-{name}")
        own = {"tree": str(tree), "profile": stem, "replay": options.balancers is not None}
        return name, common | own | {"arguments": [*arguments, *more]}

    if options.balancers is None:
        ours = [request(kernels, ROOT, f"kernels={kernels}") for kernels in options.kernels]
        return dict(ours + ([request("older", older)] if older else []))
    common["micro_batches"] = common["micro_batches"][-1:]
    jobs = {name: f"balancer={name}" for name in ("id", *(options.balancers or BALANCERS))}
    if "adaptive" in jobs:  # a run costs a mean of the two, weighted by its share of looks
        for name, threshold in (("adaptive", 1e9), ("adaptive, looking", 0)):
            jobs[name] = f"balancer={{name: adaptive, calibration: 0, threshold: {threshold}}}"
    return dict(request(name, ROOT, f"kernels={options.kernels[0]}", rule) for name, rule in jobs.items())


def cells(row, first):
    seconds, rate = row["seconds"], row["operations"] / row["seconds"]
    shown = [
        row["micro_batches"],
        f"{seconds:.3f}",
        f"{row['cpu_seconds']:.3f}",
        f"{row['tokens'] / seconds:,.0f}",
    ]
    shown += [f"{rate / 1e12:.0f}", f"{rate / H100_PEAK:.1%}", f"{row['peak']:.1f}"] if row["peak"] else "---"
    shown.append(f"{row['loss']:.4f}")
    shown.append(f"{first['tokens'] / first['seconds'] / (row['tokens'] / seconds):.3f}" if first else "-")
    if "balancing" in row:
        alone = row["balancing"]
        shown.append(f"{1e3 * alone:.2f} ms, {alone / seconds:.2%}" if alone else "-")
    return shown


def show(*row):
    print("|", " | ".join(map(str, row)), "|", flush=True)


def compare(model, requests):
    """Print each job's rows as they come. Returns whether all ran, with no wait in the balancing."""
    results = []
    for name, request in requests.items():
        results.append(rows := run(request))
        if rows is None:
            show(model, name, "failed")
        for index, row in enumerate(rows or ()):
            show(model, name, *cells(row, results[0] and results[0][index]))
    syncs = {place for rows in results for row in rows or () for place in row.get("syncs", ())}
    if syncs:
        print(f"Balancing waits for the GPU at {', '.join(sorted(syncs))}", file=sys.stderr)
    return all(results) and not syncs


def checkout(revision, scratch):
    """The tree of a folder or a commit."""
    if Path(revision, "megatron_patches").is_dir():
        return Path(revision).resolve()
    archive = subprocess.run(["git", "archive", revision], cwd=ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(
            f"--older {revision} is neither a checkout nor a commit here: {archive.stderr.decode().strip()}\n"
            "Name a folder with that release, or pass --older none."
        )
    subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
    return Path(scratch).resolve()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("arguments", nargs="*", help=f"all, {', '.join(MODELS)}, slice or configs; and KEY=VALUE")
    add("--kernels", nargs="+", default=["auto", "fused"], choices=["auto", "fused", "megatron"])
    add("--micro-batches", nargs="+", type=int, default=[1, 8], help="a step; by default 1 and 8")
    add("--ranks", type=int, default=64, help="1 pretends nothing")
    add("--older", default=RELEASE_0_2_0, help="a commit, a folder or none; by default release 0.2.0")
    add("--balancers", nargs="*", choices=list(BALANCERS), help="compare these, by default all, with id")
    add("--profile", type=Path, metavar="FOLDER", help="profile one more step of each job")
    add("--shrink", action="store_true", help="make the models tiny, in the same layout")
    add("--warm-up", action="store_true", help="only fill the compilers' caches, three jobs at a time")
    options = parser.parse_intermixed_args()
    if min(options.ranks, *options.micro_batches) < 1:
        parser.error("--ranks and --micro-batches must be at least 1")
    options.overrides = [argument for argument in options.arguments if "=" in argument]
    models = [argument for argument in options.arguments if "=" not in argument] or ["small-top3"]
    models = (
        list(MODELS)
        if "all" in models
        else [str(Path(m).resolve()) if Path(m).is_file() else m for m in models]
    )
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        has_older = options.older != "none" and options.balancers is None
        older = checkout(options.older, scratch) if has_older else None
        requests = {model: jobs(model, options, older) for model in models}
        if options.warm_up:
            shortened = [job | {"micro_batches": [1]} for own in requests.values() for job in own.values()]
            with ThreadPoolExecutor(3) as pool:
                return not all(list(pool.map(run, shortened)))
        if older:
            print(f"older is {'release 0.2.0' if options.older == RELEASE_0_2_0 else options.older}.\n")
        header = [
            *COLUMNS,
            "Time a token, over the first job's",
            *["Balancing alone"] * (options.balancers is not None),
        ]
        show(*header)
        show(*["---"] * len(header))
        passed = [compare(model, own) for model, own in requests.items()]
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
