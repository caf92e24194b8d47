"""Read a config.json so that no key goes unnoticed: each is taken, known to be harmless, or refused."""

import json
import math
from typing import Any, NoReturn

from megatron_patches.errors import UserError

#: They describe the files, the tokenizer, inference, or the balancing loss that the balancer now decides.
_HARMLESS = """
    architectures auto_map model_type _name_or_path name_or_path transformers_version dtype torch_dtype
    id_balancing bos_token_id eos_token_id pad_token_id sep_token_id tokenizer_class use_cache return_dict
    output_attentions output_hidden_states output_router_logits keys_to_ignore_at_inference id2label label2id
    problem_type chunk_size_feed_forward _attn_implementation_autoset attn_implementation pretraining_tp
    ep_size router_aux_loss_coef aux_loss_alpha seq_aux num_nextn_predict_layers num_mtp_layers
    mtp_num_hidden_layers
"""
_REQUIRED: Any = object()


class Keys:
    def __init__(self, config: dict[str, Any], prefix: str = "") -> None:
        self.config, self.prefix = config, prefix
        self._seen = set(() if prefix else _HARMLESS.split())

    def get(self, name: str, kind: type, default: Any = _REQUIRED) -> Any:
        """A value of this type. Null is the same as absent, and a number must be finite and not negative."""
        self._seen.add(name)
        if (value := self.config.get(name)) is None:
            if default is _REQUIRED:
                raise UserError(f"config.json has no {self.prefix}{name}.")
            return default
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float | int) and not 0 <= value < math.inf):
            self.refuse(name, f"it is no valid {kind.__name__}")
        return value

    def size(self, name: str, default: Any = _REQUIRED) -> Any:
        if (value := self.get(name, int, default)) == 0:
            self.refuse(name, "it must be positive")
        return value

    def whole(self, name: str, default: Any = _REQUIRED) -> int:
        """A number that transformers takes as a float, and Megatron as an integer."""
        if (value := self.get(name, float, default)) % 1 or not value:
            self.refuse(name, "Megatron takes a positive whole number")
        return int(value)

    def section(self, name: str) -> "Keys":
        return Keys(self.get(name, dict, {}), f"{self.prefix}{name}.")

    def require(self, name: str, *allowed: Any) -> None:
        """Refuse any other value of an option. It may be absent or null."""
        self._seen.add(name)
        if self.config.get(name) not in (None, *allowed):
            only = " or ".join(map(json.dumps, allowed))
            self.refuse(name, f"only {only} is supported" if allowed else "it is not supported")

    def ignore(self, *names: str) -> None:
        self._seen.update(names)

    def refuse(self, name: str, reason: str) -> NoReturn:
        value = json.dumps(self.config.get(name))
        raise UserError(f"config.json has {self.prefix}{name}={value[:80]}: {reason}.")

    def refuse_the_rest(self) -> None:
        for name, value in self.config.items():
            if name not in self._seen and value is not None:
                self.refuse(name, "this option is unknown, and may change what the model computes")
