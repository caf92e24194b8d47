"""The one mapping between a Hugging Face model and a Megatron checkpoint, for import and export.

It imports neither Megatron nor transformers. Each family's folder has its part, in `huggingface.py`.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from importlib import import_module
from typing import Any

from megatron_patches.config.families import families
from megatron_patches.errors import UserError
from megatron_patches.megatron_args import table
from megatron_patches.model.huggingface.mapping import OWN_TYPE, Mapping
from megatron_patches.model.huggingface.pieces import Piece, Shapes
from megatron_patches.model.huggingface.saved import NoEquivalentError, Saved, options_of
from megatron_patches.model.huggingface.tensors import EMBEDDING, HEAD

__all__ = ["Mapping", "Piece", "from_hugging_face", "mappings", "options_of", "to_hugging_face"]

#: Without Transformer Engine, Megatron's own model saves the norm before the experts as that of a dense MLP.
_DENSE_NORM, _MOE_NORM = "mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"


def mappings() -> dict[str, type[Mapping]]:
    """Each family's mapping, by architecture."""
    return {
        name: import_module(f"{family.package}.huggingface").MAPPING for name, family in families().items()
    }


def from_hugging_face(config: dict[str, Any], names: Collection[str]) -> Mapping:
    """The mapping of a folder with this config.json and these tensors, all of which must have a place."""
    kinds = {kind: mapping for mapping in mappings().values() for kind in mapping.model_types}
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind.removeprefix(OWN_TYPE) not in kinds:
        raise UserError(
            f"config.json has model_type={kind}. These can be imported: {', '.join(sorted(kinds))}."
        )
    mapping, left = kinds[kind.removeprefix(OWN_TYPE)](config, names := set(names)), set(names)
    for piece in mapping.pieces():
        if missing := [name for name in piece.theirs if name not in names and not piece.optional]:
            raise UserError(f"The model cannot be imported: it has no {missing[0]}.")
        left -= piece.theirs.keys()
    if left:
        raise UserError(f"The model cannot be imported: {mapping.architecture} has no place for {min(left)}.")
    return mapping


def to_hugging_face(
    model: dict[str, Any],
    shapes: Shapes,
    *,
    architecture: str,
    biased: bool,
    vocabulary: int,
    source: dict[str, Any] | None = None,
    stock: bool = True,
) -> Mapping:
    """The mapping of a checkpoint with this `model` in its run_config.yaml, and tensors of these shapes.

    For the architecture `megatron` that is the one of whichever family computes the same model.
    `source` is the config.json from which the model was imported. Without `stock`, the class is always ours.
    """
    known, options = mappings(), options_of(model)
    if architecture not in (*known, "megatron"):
        raise UserError(f"The architecture '{architecture}' is newer than this release.")
    fitting, errors = [], []
    for mapping in known.values() if architecture == "megatron" else [known[architecture]]:
        try:
            fitting.append(_export(mapping, Saved(options, shapes, biased, vocabulary, source or {}, stock)))
        except UserError as error:
            errors.append(error)
    if not fitting:  # the closest family's reason
        raise min(errors, key=lambda error: len(error.names) if isinstance(error, NoEquivalentError) else 1.5)
    return min(fitting, key=lambda mapping: (_has_empty_tensors(mapping), not mapping.is_stock))


def _export(family: type[Mapping], saved: Saved) -> Mapping:
    config, options = family.describe(saved), saved.options
    refused = table.switched_on(options, export="refuse")
    refused += [name for name in family.fixed if _differs(family.fixed[name], options, name)]
    refused += [flag for flag in family.sizes.values() if not options.get(flag)]
    is_yarn = config["rope_parameters"]["rope_type"] == "yarn"
    positions = ("rope", "none") if options["multi_latent_attention"] else ("rope", "yarn" * is_yarn)
    saved.refuse_if(options["position_embedding_type"] not in positions, "position_embedding_type")
    if refused := list(dict.fromkeys(refused + saved.refused)):
        raise NoEquivalentError(f"{family.class_name}ForCausalLM", options, refused)
    mapping = family(config)
    mapping.fused_experts = not mapping.is_stock
    mapping.routing = replace(mapping.routing, biased=saved.biased)
    layers = (key.removesuffix("mlp.router.weight") for key in saved.shapes if key.endswith("router.weight"))
    mapping.saved_as = {
        layer + _MOE_NORM: layer + _DENSE_NORM for layer in layers if layer + _DENSE_NORM in saved.shapes
    }
    backbone = {key: shape for key, shape in saved.shapes.items() if not key.startswith("mtp.")}
    if reason := _mismatch(mapping, backbone):
        raise UserError(f"This model cannot be exported: {reason}.")
    _add_mtp(mapping, saved.shapes)
    return mapping


def _differs(value: Any, options: dict[str, Any], name: str) -> bool:
    """Whether an option is not the value that a family fixes. A value of None leaves it to the family."""
    return value is not None and options[name] != value and not table.entry(name).is_idle(options)


def _add_mtp(mapping: Mapping, shapes: Shapes) -> None:
    """Keep as many MTP modules as the family has a place for."""
    depths = {key: int(match[1]) if (match := re.match(r"mtp\.layers\.(\d+)", key)) else -1 for key in shapes}
    saved = max(depths.values()) + 1
    kept, reason = int(min(saved, mapping.max_mtp_layers)), "its checkpoints have no place for more"
    mapping.keep_mtp_layers(kept)
    if kept and (wrong := _mismatch(mapping, {key: shapes[key] for key in shapes if depths[key] < kept})):
        mapping.keep_mtp_layers(kept := 0)
        reason = wrong
    mapping.config |= mapping.describe_mtp(kept)
    if kept < saved:
        mapping.notes.append(
            f"MTP is left out, on which the next token's logits do not depend: {mapping.class_name} "
            f"keeps {kept} of {saved} modules, as {reason}."
        )


def _mismatch(mapping: Mapping, shapes: Shapes) -> str | None:
    """Why the pieces are not exactly these tensors, if so."""
    left = set(shapes)
    for piece in mapping.pieces():
        for key, shape in piece.ours.items():
            if key not in shapes:
                return f"it has no {key}"
            shape, found = (mapping.flags["num_experts"],) * (piece.expert is not None) + shape, shapes[key]
            is_padded = key in (EMBEDDING, HEAD) and found[0] >= shape[0] and found[1:] == shape[1:]
            if tuple(found) != shape and not is_padded:
                return f"{key} has the shape {list(found)}, and should have {list(shape)}"
            left.discard(key)
    return f"there is no place for {min(left)}" if left else None


def _has_empty_tensors(mapping: Mapping) -> bool:
    return any(0 in shape for piece in mapping.pieces() for shape in piece.theirs.values())
