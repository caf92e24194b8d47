"""What a checkpoint says of its model: Megatron's options and the shapes of the tensors."""

from dataclasses import dataclass
from typing import Any

from megatron_patches.errors import UserError
from megatron_patches.model.huggingface.pieces import Shapes


def options_of(model: dict[str, Any]) -> dict[str, Any]:
    """The `model` of run_config.yaml as one flat mapping, also under the names of Megatron's flags.

    A function or a dtype is its dotted name.
    """
    # Of an option that both have, as `rotary_base` with latent attention, only the transformer's is set.
    options = model | model["transformer"] | (model.get("yarn") or {})
    options = {k: v.get("_target_", v) if isinstance(v, dict) else v for k, v in options.items()}
    del options["transformer"]
    return options | {
        "num_experts": options["num_moe_experts"],
        "swiglu": options["gated_linear_unit"] and options["activation_func"] == "torch.nn.functional.silu",
        "max_position_embeddings": options["seq_length"],
        "untie_embeddings_and_output_weights": not options["share_embeddings_and_output_weights"],
    }


class NoEquivalentError(UserError):
    """A family's classes cannot compute a model."""

    def __init__(self, family: str, options: dict[str, Any], names: list[str]) -> None:
        settings = ", ".join(f"{name}={options.get(name)}" for name in names)
        super().__init__(
            f"This model cannot be exported: {family} has no equivalent of Megatron's {settings}."
        )
        self.names = names


@dataclass
class Saved:
    options: dict[str, Any]
    shapes: Shapes
    biased: bool
    vocabulary: int
    #: The config.json from which the model was imported, or nothing.
    source: dict[str, Any]
    #: Whether to name transformers' own class where that computes the model.
    stock: bool

    def __post_init__(self) -> None:
        #: The options that have turned out to have no equivalent.
        self.refused: list[str] = []

    def __getitem__(self, name: str) -> Any:
        return self.options[name]

    def refuse_if(self, condition: Any, *names: str) -> None:
        if condition:
            self.refused += names

    def layers_with(self, key: str) -> list[bool]:
        return [f"decoder.layers.{index}.{key}" in self.shapes for index in range(self["num_layers"])]

    def dense_layers(self) -> list[int]:
        return [index for index, is_moe in enumerate(self.layers_with("mlp.router.weight")) if not is_moe]
