"""Muon by Qwen's recipe, on Megatron's own Muon."""

from typing import Any

from megatron_patches.compat import emerging
from megatron_patches.optimizer.splits import mark_muon_weights, splits_of


def install(run_config: Any) -> None:
    """Make `pretrain` build the optimizer that the run config names. Call it before the model is built."""
    if run_config.optimizer.optimizer in ("adam", "sgd"):
        return
    emerging.adapt_emerging_optimizers()
    if run_config.optimizer.optimizer == "muon":
        from megatron_patches.optimizer.muon import SplitMuon  # its base class exists only now

        emerging.replace_muon(
            SplitMuon, lambda config, chunks: {"config": config, "splits": splits_of(chunks, config)}
        )
        run_config.model.pre_wrap_hooks.append(mark_muon_weights)
