"""`idbal inspect`: how a checkpoint routes tokens at inference. Nothing in the run changes."""

import functools
import io
import math
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track
from torch import Tensor

from megatron_patches.config import Config, load_config
from megatron_patches.data.checks import require_fit
from megatron_patches.data.indexed import read_tokens
from megatron_patches.data.selection import Selection, select_data
from megatron_patches.errors import UserError
from megatron_patches.formats import RUN, write_atomically
from megatron_patches.hardware import choose_hardware
from megatron_patches.kernels.scores import biased_logits, choice_scores
from megatron_patches.runs.folder import CONFIG_FILE
from megatron_patches.train.adapt import adapt_megatron
from megatron_patches.train.whole_model import load_model, quietly

#: Sequences are batched up to this many tokens.
BATCH_TOKENS = 8192
_PLOT_FORMATS = (".png", ".svg", ".pdf")
#: The title of every plot, and the only sign that it may be overwritten.
SIGNATURE = "Written by idbal inspect"
_LARGEST_PLOT = 1 << 22


@dataclass(frozen=True)
class Inspection:
    """The results, with one entry for each MoE layer of the backbone. Entropies are means, in nats."""

    step: int
    #: Why the step is not the run's last, if so.
    notes: list[str]
    tokens: int
    experts: int
    topk: int
    #: Counted from 1.
    layers: NDArray[np.int64]
    inactive: NDArray[np.float64]
    topk_entropy: NDArray[np.float64]
    pool_entropy: NDArray[np.float64]


class Window(NamedTuple):
    """A stretch of a data set's tokens."""

    prefix: str
    start: int
    tokens: NDArray[np.int64]


def inspect_run(run: Path, data: str | None, tokens: int, out: Path) -> Inspection:
    if out.suffix.lower() not in _PLOT_FORMATS:
        raise UserError(f"--out must end in one of {', '.join(_PLOT_FORMATS)}.")
    if not out.parent.is_dir():
        raise UserError(f"--out: the folder {out.parent} does not exist.")
    _require_replaceable(out)
    result = measure(run, data, tokens)
    print(f"{run} at step {result.step}: {result.tokens:,} tokens, top-{result.topk} of {result.experts}")
    print(table(result), *result.notes, sep="\n")
    image = io.BytesIO()
    plot(result, run.resolve().name).savefig(
        image, format=out.suffix.lower()[1:], dpi=150, metadata={"Title": SIGNATURE}
    )
    _require_replaceable(out)
    write_atomically(out.resolve(), image.getvalue())
    print(f"Plot: {out}")
    return result


def _require_replaceable(out: Path) -> None:
    # A PDF has its title near its end.
    is_small = out.is_file() and out.stat().st_size < _LARGEST_PLOT
    if out.exists() and not (is_small and (not (data := out.read_bytes()) or SIGNATURE.encode() in data)):
        raise UserError(
            f"{out} exists, and `idbal inspect` did not write it. Remove it or choose another name."
        )


def measure(run: Path, data: str | None, tokens: int) -> Inspection:
    """Run tokens through the model with the saved bias. A process calls this once."""
    info, config = RUN.read(run), load_config(run / CONFIG_FILE)
    settings = info["settings"]
    if not config.megatron.get("num_layers"):
        raise UserError(f"{run} was trained by a script of its own, so only that script can build its model.")
    selection = _select_data(run, config, settings, data)
    hardware = choose_hardware("auto")
    with quietly():
        adapt_megatron(hardware)
        model, step, notes = load_model(config, hardware, run)
        require_fit(selection.prefixes, settings.get("megatron.vocab_size") or model.vocab_size)
        probes = {
            layer.layer_number: _Probe(layer.mlp.router)
            for layer in model.decoder.layers
            if hasattr(layer.mlp, "router")
        }
        read, windows = 0, sample_windows(selection, tokens, settings["megatron.seq_length"])
        batches = list(_batches(windows))
        for batch in track(batches, "Reading", console=Console(stderr=True), disable=not sys.stderr.isatty()):
            ids = torch.from_numpy(np.stack([window.tokens for window in batch]))
            real = ids != settings.get("megatron.null_tokenizer_pad_id", -1)
            for probe in probes.values():
                probe.real_T = real.T.flatten().cuda()
            with torch.no_grad():
                model((ids * real).cuda(), attention_mask=None, **_boundaries(batch, settings))
            read += int(real.sum())
    if not read:
        raise UserError("The sampled tokens are all pads. Raise --tokens.")
    means = np.array([probe.result(read) for probe in probes.values()])
    shape = model.config
    return Inspection(
        step, notes, read, shape.num_moe_experts, shape.moe_router_topk, np.array([*probes]), *means.T
    )


def _select_data(run: Path, config: Config, settings: dict[str, Any], data: str | None) -> Selection:
    items = [data] if data else config.megatron.get("data_path") or config.data
    if not items:
        raise UserError(f"{run} names no data that inspect can read. Add --data FOLDER.")
    try:
        selection = select_data(items, lambda line: print(line, file=sys.stderr))
    except UserError as error:
        raise (error if data else UserError(f"{error} It is the run's own; add --data FOLDER.")) from None
    ours, theirs = settings.get("tokenizer"), selection.tokenizer
    if ours and theirs and not theirs["sha256"].startswith(ours):
        raise UserError(
            f"The data's tokenizer is not the one that {run} was trained with. "
            f"Prepare the data with --tokenizer {run}."
        )
    return selection


def sample_windows(selection: Selection, tokens: int, length: int) -> list[Window]:
    """Up to `tokens` tokens, in sequences that are evenly spaced over the data and never overlap."""
    items, corpora = selection.data_path, list(map(read_tokens, selection.prefixes))
    weighted = len(items) > len(corpora)
    weights = np.array(items[::2] if weighted else [len(corpus) for corpus in corpora], dtype=float)
    ends = np.rint(weights.cumsum() / weights.sum() * math.ceil(tokens / length)).astype(int)
    sampled = []
    for prefix, corpus, wanted in zip(selection.prefixes, corpora, np.diff(ends, prepend=0), strict=True):
        windows = math.ceil(len(corpus) / length)
        taken = min(int(wanted), windows)
        for start in (i * windows // taken * length for i in range(taken)):
            sampled.append(Window(prefix, start, np.array(corpus[start:][: min(length, tokens)], np.int64)))
            tokens -= len(sampled[-1].tokens)
    return sampled


def _batches(windows: list[Window]) -> Iterator[list[Window]]:
    for length in sorted({len(window.tokens) for window in windows}):
        alike = [window for window in windows if len(window.tokens) == length]
        size = BATCH_TOKENS // length or 1
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _boundaries(batch: list[Window], settings: dict[str, Any]) -> dict[str, Any]:
    """The model's arguments that restart positions and keep documents apart, as far as the run did."""
    from megatron_patches.compat.document_bounds import find_documents
    from megatron_patches.megatron_args.documents import MASKING, RESETTING

    masks, resets = (
        any(settings.get(f"megatron.{flag}") for flag in flags) for flags in (MASKING, RESETTING)
    )
    positions = torch.arange(len(batch[0].tokens)).expand(len(batch), -1)
    documents = None
    if masks or resets:
        documents = find_documents(torch.from_numpy(np.stack([_is_last(window) for window in batch])))
    if documents and resets:
        positions = torch.cat([torch.arange(length) for length in documents.lengths]).view_as(positions)
    return {"position_ids": positions.cuda(), "packed_seq_params": documents if masks else None}


def _is_last(window: Window) -> NDArray[np.bool_]:
    """Whether a document of the data's index starts after each token."""
    index = _indexed(window.prefix).index
    after = (window.start + 1 + np.arange(len(window.tokens))) * index.dtype_size
    starts = index.sequence_pointers
    return np.isin(after, starts[bisect_left(starts, after[0]) : bisect_right(starts, after[-1])])


@functools.cache
def _indexed(prefix: str) -> Any:
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    return IndexedDataset(prefix)


class _Probe:
    """Sums over the tokens that pass one router."""

    #: Which tokens of the next batch are not pads.
    real_T: Tensor

    def __init__(self, router: Any) -> None:
        self.counts: Any = 0
        self.entropies: Any = 0
        router.register_forward_hook(self._after_router)

    def _after_router(self, router: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
        # Either both are [T, K], or the weights are [T, E], with zeros for the experts not chosen.
        weights, chosen = (tensor[self.real_T] for tensor in output)
        experts_A = chosen.nonzero()[:, 1] if chosen.dtype == torch.bool else chosen.flatten()
        self.counts += experts_A.bincount(minlength=router.num_experts)
        logits_TE = router.gating(inputs[0]).flatten(0, -2)[self.real_T].float()
        bias_E = logits_TE.new_zeros(()) if router.expert_bias is None else router.expert_bias
        if router.score_function == "softmax":
            pool_TE = biased_logits(logits_TE, bias_E).softmax(-1)
        else:
            pool_TE = (choice_scores(logits_TE, router.score_function) + bias_E).clamp(min=0)
        self.entropies += torch.stack((_entropy_sum(weights), _entropy_sum(pool_TE)))

    def result(self, tokens: int) -> list[float]:
        return [(self.counts == 0).double().mean().item(), *(self.entropies / tokens).tolist()]


def _entropy_sum(weights: Tensor) -> Tensor:
    """Sum the rows' entropies, each row normalised first. A row of zeros counts as 0."""
    return torch.special.entr(torch.nn.functional.normalize(weights.float(), p=1, eps=1e-30)).double().sum()


def table(result: Inspection) -> str:
    columns = np.stack((result.inactive, result.topk_entropy, result.pool_entropy), axis=1)
    even = (0, math.log(result.topk), math.log(result.experts))
    rows = [*zip(result.layers, columns, strict=True), ("mean", columns.mean(0)), ("even", even)]
    lines = (f"{name:>5}{values[0]:>18.2%}{values[1]:>15.4f}{values[2]:>20.4f}" for name, values in rows)
    return "\n".join(["layer  inactive experts  top-K entropy  whole-pool entropy", *lines])


def plot(result: Inspection, name: str) -> Figure:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    figure.suptitle(f"{name}, step {result.step:,}, {result.tokens:,} tokens", parse_math=False)
    panels = (
        ("Inactive experts", result.inactive, None),
        ("Top-K entropy (nats)", result.topk_entropy, result.topk),
        ("Whole-pool entropy (nats)", result.pool_entropy, result.experts),
    )
    for axes, (title, values, choices) in zip(figure.subplots(1, 3), panels, strict=True):
        axes.plot(result.layers, values, marker="o", clip_on=False)
        axes.set(title=title, xlabel="layer")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        if choices is None:
            axes.set_ylim(0, max(0.01, 1.1 * values.max()))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes.axhline(math.log(choices), color="grey", linestyle="--", label=f"even: ln {choices}")
            axes.ticklabel_format(axis="y", useOffset=False)
            axes.legend()
    return figure
