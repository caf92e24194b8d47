"""The `idbal` command. Each subcommand imports what it needs when it runs, so `--help` is instant."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from megatron_patches.errors import UserError
from megatron_patches.train.failure_notes import noting_errors

app = typer.Typer(
    help="Pretrain very sparse Mixture-of-Experts models on Megatron, with balanced experts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigName = Annotated[
    str, Argument(metavar="CONFIG", help="A YAML file, a run folder, or a preset such as tiny.")
]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="For example balancer=sign.")]


@app.command()
def train(config: ConfigName, overrides: Overrides = None) -> None:
    """Train, or resume, a model. Run it under torchrun for several ranks."""
    from megatron_patches.config import load_config
    from megatron_patches.train import launch

    launch.train(load_config(config, overrides or ()))


@app.command()
def prepare(
    inputs: Annotated[
        list[str],
        Argument(help="JSONL, Parquet, Arrow, CSV or text: files, folders, globs, URLs, or - for a pipe."),
    ],
    out: Annotated[Path, Option(help="The folder to create; give it to `data:`.")],
    tokenizer: Annotated[
        str | None, Option(help="A tokenizer.json or .model, a folder with one, or a Hugging Face name.")
    ] = None,
    vocab_size: Annotated[
        int | None, Option(help="Without --tokenizer: the size to train.  [default: 8192]")
    ] = None,
    field: Annotated[str | None, Option(help="The field or column with the text.  [default: text]")] = None,
    format: Annotated[
        str | None, Option(help="jsonl, csv, tsv, parquet, arrow or text.  [default: by name and content]")
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(help="Leave out files and folders that match this glob. Can be repeated.")
    ] = None,
    eod_token: Annotated[str | None, Option(help="The token of --tokenizer that ends a document.")] = None,
    skip_bad_records: Annotated[
        bool, Option("--skip-bad-records", help="Leave bad records out, and list them in skipped.jsonl.")
    ] = False,
    workers: Annotated[int | None, Option(min=1, help="Processes.  [default: all cores]")] = None,
    task: Annotated[
        str | None,
        Option(metavar="I/N", help="Tokenise only share I of N, from 0. A run without --task joins them."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the tokenizer and every file, and stop.")
    ] = False,
) -> None:
    """Tokenise a corpus into a Megatron data set. The same command resumes."""
    from megatron_patches.data import prepare as preparation
    from megatron_patches.data.manifest import describe
    from megatron_patches.data.shares import parse_task
    from megatron_patches.progress import byte_progress

    if tokenizer and vocab_size is not None:
        raise UserError("--vocab-size is for a new tokenizer; --tokenizer has its own size.")
    if eod_token and not tokenizer:
        raise UserError("--eod-token needs --tokenizer.")
    with byte_progress("Tokenising") as progress:
        manifest = preparation.prepare(
            inputs,
            out,
            tokenizer,
            vocab_size=preparation.DEFAULT_VOCABULARY if vocab_size is None else vocab_size,
            field=field,
            format=format and format.lower(),
            exclude=exclude or (),
            eod_token=eod_token,
            skip_bad_records=skip_bad_records,
            workers=workers,
            task=None if task is None else parse_task(task),
            dry_run=dry_run,
            progress=progress,
        )
    if manifest:
        print(describe(manifest, out))
    elif not dry_run:
        print(f"Task {task} is finished. Once all are, the same command without --task writes {out}.")


@app.command()
def plan(
    config: ConfigName,
    overrides: Overrides = None,
    gpus: Annotated[int, Option(min=1, help="The number of GPUs in the whole job.")] = 1,
    gpu_memory: Annotated[float, Option(min=1, help="Memory of one GPU, in GiB.")] = 79.0,
    flags: Annotated[bool, Option("--flags", help="Also print the exact Megatron flags.")] = False,
    ready: Annotated[
        bool, Option("--ready", help="The job is about to be submitted: it needs data, and its packages.")
    ] = False,
    image: Annotated[
        str | None, Option(help="The container that the job runs in, whose packages are not checked.")
    ] = None,
) -> None:
    """Check a config and a layout, and estimate its size. Needs no GPU."""
    from megatron_patches.config import load_config
    from megatron_patches.plan import print_plan

    print_plan(load_config(config, overrides or ()), gpus, gpu_memory, flags, ready, image)


@app.command()
def check(
    config: ConfigName,
    overrides: Overrides = None,
    timeout: Annotated[
        float, Option(min=1, help="Seconds after which one step, save or load counts as a hang.")
    ] = 300,
    scratch: Annotated[
        Path | None,
        Option(help="Where to save for a while; all nodes must see it.  [default: beside run.dir]"),
    ] = None,
) -> None:
    """Try the nodes, links, kernels and the real model, and say what the run will cost.

    Start it as you would start train. The run's folder is left alone. The status is 0 only if all passes.
    """
    from megatron_patches.check import command

    raise typer.Exit(command.check(config, overrides or (), timeout, scratch))


@app.command(context_settings={"allow_interspersed_args": False})
def wrap(
    arguments: Annotated[list[str], Argument(metavar="[KEY=VALUE]... SCRIPT [SCRIPT ARGUMENTS]...")],
) -> None:
    """Run your own Megatron script, unmodified, with a balancer and our metrics.

    For example: idbal wrap balancer=id run.dir=runs/id pretrain_gpt.py --num-layers 12 ...
    """
    from megatron_patches.train.wrap import wrap_script

    wrap_script(arguments)


@app.command()
def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, finished or still running.")],
    out: Annotated[Path, Option(help="The HTML report to write.")] = Path("report.html"),
    format: Annotated[
        Literal["text", "csv", "markdown"], Option(case_sensitive=False, help="How to print the table.")
    ] = "text",
    plot: Annotated[Path | None, Option(help="Also save the MaxVio curves as an image (.png, .svg).")] = None,
) -> None:
    """Print the paper's table for some runs, and write a self-contained report."""
    from megatron_patches.report.command import compare_runs

    compare_runs(runs, out, format, plot)


@app.command()
def inspect(
    run: Annotated[Path, Argument(help="A run folder with a checkpoint. Nothing in it changes.")],
    data: Annotated[str | None, Option(help="A prepared data set.  [default: the run's own]")] = None,
    tokens: Annotated[int, Option(min=1, help="How many tokens to read.")] = 65_536,
    out: Annotated[Path, Option(help="The plot to write.")] = Path("inspect.png"),
) -> None:
    """Measure each layer at inference: inactive experts, top-K entropy and whole-pool entropy."""
    from megatron_patches.inspection import inspect_run

    inspect_run(run, data, tokens, out)


@app.command()
def export(
    run: Annotated[Path, Argument(help="A run folder, or one from `idbal import`. Nothing in it changes.")],
    out: Annotated[Path, Option(help="The folder to create.")],
    step: Annotated[int | None, Option(help="The checkpoint's step.  [default: the last whole one]")] = None,
    dtype: Annotated[
        str | None, Option(help="bfloat16, float16 or float32. Biases stay fp32.  [default: the run's]")
    ] = None,
    max_shard_size: Annotated[str, Option(help="The size of a file of weights.")] = "5GB",
    tokenizer: Annotated[
        str | None, Option(help="For a run without one; or the same one with a chat template or more tokens.")
    ] = None,
    eod_token: Annotated[str | None, Option(help="The token of --tokenizer that ends a document.")] = None,
    own_code: Annotated[
        bool, Option("--own-code", help="Write our classes even where transformers' own would do.")
    ] = False,
) -> None:
    """Write a checkpoint as a Hugging Face model. Needs no GPU, and memory for one shard."""
    from megatron_patches.export import export_run
    from megatron_patches.progress import byte_progress

    if eod_token and not tokenizer:
        raise UserError("--eod-token needs --tokenizer.")
    with byte_progress("Exporting") as progress:
        lines = export_run(
            run,
            out,
            step=step,
            dtype=dtype,
            max_shard_size=max_shard_size,
            tokenizer=tokenizer,
            eod_token=eod_token,
            own_code=own_code,
            progress=progress,
        )
    print(*lines, sep="\n")


@app.command("import")
def import_(
    model: Annotated[str, Argument(help="A Hugging Face model: a folder, or a name on the Hub.")],
    out: Annotated[Path, Option(help="The folder to create; extend its model.yaml.")],
    revision: Annotated[str | None, Option(help="For a name on the Hub: a branch, tag or commit.")] = None,
    tokenizer: Annotated[str | None, Option(help="As for prepare.  [default: the model's own]")] = None,
    eod_token: Annotated[str | None, Option(help="The token that ends a document.")] = None,
    without_mtp: Annotated[bool, Option("--without-mtp", help="Leave the MTP modules out.")] = False,
) -> None:
    """Turn a Hugging Face model into a checkpoint to train on from. Needs no GPU, and little memory."""
    from megatron_patches.importer import import_model
    from megatron_patches.progress import byte_progress

    with byte_progress("Importing") as progress:
        lines = import_model(
            model,
            out,
            revision=revision,
            tokenizer=tokenizer,
            eod_token=eod_token,
            without_mtp=without_mtp,
            progress=progress,
        )
    print(*lines, sep="\n")


@app.command()
def demo(out: Annotated[Path, Option(help="Where the runs and the report go.")] = Path("runs/demo")) -> None:
    """Train `tiny` with the paper's four balancers and `adaptive`, and compare them."""
    from megatron_patches.demo import run_demo

    run_demo(out)


@app.command()
def study(
    config: Annotated[
        str | None,
        Argument(
            metavar="[CONFIG]", help="A YAML file or a preset.  [default: study; with a GPU, study-large]"
        ),
    ] = None,
    overrides: Overrides = None,
    out: Annotated[Path, Option(help="Where the runs and the results go.")] = Path("runs/study"),
    seeds: Annotated[int, Option(min=1, max=100, help="Runs of each arm.")] = 3,
    only: Annotated[
        list[str] | None,
        Option(help="Train only SCENARIO, ARM or SCENARIO/ARM; `long` and `muon` need it. Repeatable."),
    ] = None,
    other: Annotated[
        Path | None,
        Option(help="Text or prepared data for continued pretraining.  [default: torch's C++ headers]"),
    ] = None,
    jobs: Annotated[
        int | None, Option(min=1, help="Runs at a time.  [default: one a core, and at most 8 a GPU]")
    ] = None,
) -> None:
    """Compare all balancers over scenarios and seeds. The same command resumes."""
    from megatron_patches.study import run_study

    arguments = ([config] if config else []) + (overrides or [])
    run_study(arguments, out, seeds, only or [], other, jobs)


def main() -> None:
    try:
        with noting_errors():  # so that Slurm does not requeue a wrong config
            app(prog_name="idbal")
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
