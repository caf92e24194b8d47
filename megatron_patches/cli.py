"""The `idbal` command. Each subcommand imports what it needs when it runs, so `--help` is instant."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from megatron_patches.errors import UserError

app = typer.Typer(
    help="Pretrain very sparse Mixture-of-Experts models on Megatron, with balanced experts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A YAML file, or a preset such as tiny or small-top3.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="For example balancer=sign.")]


@app.command()
def train(config: ConfigName, overrides: Overrides = None) -> None:
    """Train, or resume, a model. Run it under torchrun for several ranks."""
    from megatron_patches.config import load_config
    from megatron_patches.train import launch

    launch.train(load_config(config, overrides or ()))


@app.command()
def prepare(
    inputs: Annotated[list[Path], Argument(help="JSONL or text files, gzipped or not, or folders of them.")],
    out: Annotated[Path, Option(help="The folder to create; give it to `data:`.")],
    tokenizer: Annotated[
        str | None, Option(help="A tokenizer.json or .model, a folder with one, or a Hugging Face name.")
    ] = None,
    vocab_size: Annotated[int | None, Option(help="Without --tokenizer: the size to train.  [default: 8192]")] = None,
    field: Annotated[str, Option(help="The JSONL field that holds the text.")] = "text",
    eod_token: Annotated[str | None, Option(help="The token of --tokenizer that ends a document.")] = None,
    workers: Annotated[int | None, Option(min=1, help="Processes.  [default: all cores]")] = None,
) -> None:
    """Tokenise text into a Megatron data set."""
    from megatron_patches.data import prepare as preparation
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
            eod_token=eod_token,
            workers=workers,
            progress=progress,
        )
    empty = f", {manifest['empty_documents']:,} empty ones left out" if manifest["empty_documents"] else ""
    print(
        f"{out}: {manifest['tokens']:,} tokens in {manifest['documents']:,} documents{empty}; "
        f"a vocabulary of {manifest['tokenizer']['vocab_size']:,}. Train on it with data={out}"
    )


def main() -> None:
    try:
        app(prog_name="idbal")
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
