"""The unit of a mapping: a few of Megatron's tensors, and the Hugging Face tensors with the same numbers.

The conversions are torch operations that move numbers and never round them. They run on the meta device too,
and gradients flow through them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
Convert = Callable[..., tuple[Tensor, ...]]


def _unchanged(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors


@dataclass(frozen=True)
class Piece:
    """`to_ours` takes the tensors of `theirs` in order and returns those of `ours`; `to_theirs` undoes it."""

    #: By key in Megatron's checkpoint.
    ours: Shapes
    #: By name in the safetensors files.
    theirs: Shapes
    to_ours: Convert = _unchanged
    to_theirs: Convert = _unchanged
    #: If set, `ours` stands for this index of tensors that hold all of a layer's experts.
    expert: int | None = None
    #: Whether `theirs` must be stored in fp32.
    fp32: bool = False
    #: Whether `theirs` only repeats another piece, or holds zeros. A folder may lack it.
    optional: bool = False


Pieces = Iterator[Piece]


def under(ours: str, theirs: str, pieces: Iterable[Piece]) -> Pieces:
    """The pieces with a prefix before the names of each side."""
    for piece in pieces:
        yield replace(
            piece,
            ours={ours + name: shape for name, shape in piece.ours.items()},
            theirs={theirs + name: shape for name, shape in piece.theirs.items()},
        )


def swapped(piece: Piece) -> Piece:
    return Piece(piece.theirs, piece.ours, piece.to_theirs, piece.to_ours)


def same(ours: str, theirs: str, *shape: int) -> Piece:
    return Piece({ours: shape}, {theirs: shape})


def joined(ours: str, theirs: Shapes, blocks: int = 1, axis: int = 0) -> Piece:
    """One tensor of ours: along `axis` the first block of each of theirs, then the second, and so on."""
    sizes, first = [shape[axis] for shape in theirs.values()], next(iter(theirs.values()))

    def join(*parts: Tensor) -> tuple[Tensor, ...]:
        split = [part.unflatten(axis, (blocks, -1)) for part in parts]
        return (torch.cat(split, axis + 1).flatten(axis, axis + 1),)

    def split(whole: Tensor) -> tuple[Tensor, ...]:
        parts = whole.unflatten(axis, (blocks, -1)).split([size // blocks for size in sizes], axis + 1)
        return tuple(part.flatten(axis, axis + 1) for part in parts)

    return Piece({ours: (*first[:axis], sum(sizes), *first[axis + 1 :])}, theirs, join, split)


def reordered(piece: Piece, order: Tensor) -> Piece:
    """The piece, with row `order[i]` of its one tensor of ours moved to row i."""
    back = order.argsort()
    return replace(
        piece,
        to_ours=lambda *theirs: (piece.to_ours(*theirs)[0][order],),
        to_theirs=lambda ours: piece.to_theirs(ours[back]),
    )


def by_token(ours: str, theirs: str, tokens: int, width: int) -> Piece:
    """An embedding or a head. Megatron's may have further rows, as padding."""
    return replace(same(ours, theirs, tokens, width), to_theirs=lambda weight: (weight[:tokens],))


def zeros(theirs: str, *shape: int) -> Piece:
    """A tensor that transformers' class needs, for a part that the model does not have."""
    return Piece({}, {theirs: shape}, lambda _: (), lambda: (torch.zeros(shape),), optional=True)


def mlp(hidden: int, width: int) -> Pieces:
    yield joined("linear_fc1.weight", dict.fromkeys(("gate_proj.weight", "up_proj.weight"), (width, hidden)))
    yield same("linear_fc2.weight", "down_proj.weight", hidden, width)


def experts(count: int, hidden: int, width: int, fused: bool) -> Pieces:
    """A layer's experts: three tensors each, as in most public checkpoints, or two for all of them."""
    if fused:
        yield same("experts.linear_fc1.weight", "gate_up_proj", count, 2 * width, hidden)
        yield same("experts.linear_fc2.weight", "down_proj", count, hidden, width)
        return
    for piece in mlp(hidden, width):
        for index in range(count):
            yield from under("experts.", f"{index}.", [replace(piece, expert=index)])
