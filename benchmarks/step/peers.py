"""Be the last rank of a job whose other ranks do not exist, on Megatron's fake process group.

That group leaves some outputs unwritten, and overwrites the other ranks' slices of the weights. Here every
rank is taken to do what this one does: it receives as many rows as it sends, and sums stay its own.
"""

import contextlib
import os
from dataclasses import replace

import torch.distributed as dist


def pretend(ranks):
    """Call it before Megatron is imported, which binds some of these functions."""
    os.environ.update(RANK=str(ranks - 1), WORLD_SIZE=str(ranks), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    for stand_in in (
        *(all_to_all_single, all_gather_into_tensor, reduce_scatter_tensor),
        *(all_gather_object, broadcast_object_list, batch_isend_irecv),
    ):
        setattr(dist, stand_in.__name__, stand_in)
    # `idbal train` refuses the flag, as such a job learns nothing. Release 0.2.0 has no table.
    with contextlib.suppress(ImportError):
        from megatron_patches.megatron_args import table

        table.entries()["fake_process_group"] = replace(table.entry("fake_process_group"), refuse=None)


def share_the_probe(sequences):
    """Put this rank's first micro-batch into `adaptive`'s probe, as the first ranks' is."""
    with contextlib.suppress(ImportError):  # earlier releases have none
        from megatron_patches.hooks import probe_pass

        probe_pass.probe_sequences = lambda batch, seq_length: sequences


class Done:
    def wait(self):
        return True


def all_to_all_single(output, input, *args, **kwargs):
    output.copy_(input)
    return Done()


def all_gather_into_tensor(output, input, *args, **kwargs):
    """Weights are gathered in place, and the other ranks' slices stay as they were initialised."""
    if not _share_memory(output, input):
        output.view(-1, *input.shape).copy_(input)
    return Done()


def reduce_scatter_tensor(output, input, *args, **kwargs):
    if not _share_memory(output, input):
        output.copy_(input.view(-1, *output.shape)[-1])
    return Done()


def all_gather_object(objects, own, *args, **kwargs):
    objects[:] = [own] * len(objects)


def broadcast_object_list(*args, **kwargs):
    pass


def batch_isend_irecv(operations):
    """The stage before sends noise."""
    for operation in operations:
        if operation.op is dist.irecv:
            operation.tensor.detach().normal_()
    return [Done() for _ in operations]


def _share_memory(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
