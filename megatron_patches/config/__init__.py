"""From YAML files and `key=value` overrides to a checked `Config`."""

from megatron_patches.config.schema import Config, build_config, load_config

__all__ = ["Config", "build_config", "load_config"]
