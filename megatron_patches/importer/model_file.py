"""model.yaml, and Megatron's own judgement of it."""

from pathlib import Path
from typing import Any

from megatron_patches.config.schema import build_config
from megatron_patches.errors import UserError
from megatron_patches.hardware import Hardware, choose_hardware
from megatron_patches.model.huggingface import Mapping, Piece
from megatron_patches.runs.folder import dump_tree
from megatron_patches.train.adapt import adapt_megatron
from megatron_patches.train.whole_model import build_model, quietly, sharded_weights

FILE = "model.yaml"
SEQUENCE = 4096
#: No model says how to train it. The rate is that of the paper's continued pretraining.
_TRAINING = {
    **{"micro_batch_size": 1, "train_iters": 1000, "lr": 3e-5, "lr_decay_style": "constant"},
    **{"adam_beta1": 0.9, "adam_beta2": 0.95, "weight_decay": 0.1, "clip_grad": 1.0},
}


def write(folder: Path, mapping: Mapping) -> None:
    def indented(flags: dict[str, Any]) -> str:
        return "".join(f"  {line}\n" for line in dump_tree(flags).splitlines())

    (folder / FILE).write_text(
        "# From `idbal import`. Extend this file, and give it data, a batch size and a layout.\n"
        f"architecture: {mapping.architecture}\nmegatron:\n"
        "  pretrained_checkpoint: .   # this folder, wherever it is\n\n"
        f"  # The model.\n{indented(_model_flags(mapping))}\n"
        f"  # A start for your own settings.\n{indented(_training_flags(mapping))}"
    )


def whole_shape(mapping: Mapping, piece: Piece, key: str) -> tuple[int, ...]:
    """The shape of one of a piece's tensors in the checkpoint, where a layer's experts are one."""
    return (mapping.flags["num_experts"],) * (piece.expert is not None) + piece.ours[key]


def checked_run_config(mapping: Mapping) -> Any:
    """Build the model without weights, and refuse it unless it asks for exactly the mapping's tensors.

    After this call, the process can no longer train.
    """
    flags = _model_flags(mapping) | _training_flags(mapping)
    balancer = "frozen" if mapping.biased else "none"
    config = build_config({"architecture": mapping.architecture, "balancer": balancer, "megatron": flags})
    with quietly():
        adapt_megatron(choose_hardware("cpu"), device="meta")
        from megatron.training import global_vars

        from megatron_patches.checkpoint.contents import tensors_in

        model = build_model(config.in_folder("imported"), Hardware())
        wanted = {tensor.key: tuple(tensor.global_shape) for tensor in tensors_in(sharded_weights(model))}
    given = {key: whole_shape(mapping, piece, key) for piece in mapping.pieces() for key in piece.ours}
    if differing := [key for key in wanted | given if wanted.get(key) != given.get(key)]:
        raise UserError(
            f"The model cannot be imported: for {differing[0]}, Megatron's model has "
            f"{wanted.get(differing[0], 'no place')}, and this one has {given.get(differing[0], 'nothing')}."
        )
    return global_vars.get_run_config()


def _model_flags(mapping: Mapping) -> dict[str, Any]:
    flags = mapping.flags | {"moe_router_score_function": mapping.score_function}
    # Megatron's own way to write a pattern of layers takes one line.
    return {
        name: str(value).replace(" ", "") if isinstance(value, list) else value
        for name, value in flags.items()
    }


def _training_flags(mapping: Mapping) -> dict[str, Any]:
    return {"seq_length": min(SEQUENCE, mapping.flags["max_position_embeddings"])} | _TRAINING
