"""From a config and Megatron's arguments to the config of the model's builder."""

from argparse import Namespace

from megatron.training import argument_utils
from megatron.training.config.instantiate_utils import target_allowlist

from megatron_patches.compat import flat_state
from megatron_patches.config import Config
from megatron_patches.config.families import STOCK
from megatron_patches.megatron_args.flags import Flags
from megatron_patches.model import fast_path
from megatron_patches.model.builder import FamilyConfig, specs_of
from megatron_patches.train.start import continued_checkpoint


def model_config(config: Config, args: Namespace, flags: Flags, notes: list[str]) -> FamilyConfig:
    """It adds to `notes` what the fast path cannot do."""
    continued = continued_checkpoint(config, flags) if config.architecture == STOCK else None
    target_allowlist.add_exact(FamilyConfig.builder)
    model = argument_utils.gpt_config_from_args(args, model_config_cls=FamilyConfig)
    values = vars(model.transformer) | vars(args)
    model.architecture, model.fused_kernels = config.architecture, config.kernels == "fused"
    model.stock_parts = fast_path.stock_parts_of_job(config, values, continued)
    if "experts" not in model.stock_parts:
        flat_state.mark_flat_optimizer_state()
    model.yarn = {name: value for name, value in vars(model.transformer).items() if name.startswith("yarn_")}
    specs_of(config.architecture).configure(model, args)
    notes += fast_path.notes(config, values, continued)
    return model
