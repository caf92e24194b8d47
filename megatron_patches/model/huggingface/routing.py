"""How a model routes, from config.json to Megatron's flags and back.

transformers has two routers here. Qwen's has softmax scores and nothing else. DeepSeek's has sigmoid scores,
a bias, a scaling factor and groups. Any other is written as `router`, which only our own classes read.
"""

from dataclasses import asdict, dataclass
from typing import Any, Self

from megatron_patches.model.huggingface.keys import Keys
from megatron_patches.model.huggingface.saved import Saved

#: DeepSeek's router ranks a group by its two best experts, and Megatron's by `topk // groups_per_token`.
BEST_OF_A_GROUP = 2
SCORE_FUNCTIONS = ("sigmoid", "softmax", "sqrtsoftplus")


@dataclass(frozen=True)
class Routing:
    score_function: str = "softmax"
    biased: bool = False
    scaling_factor: float = 1.0
    groups: int | None = None
    groups_per_token: int | None = None

    @classmethod
    def of_saved(cls, saved: Saved) -> Self:
        score_function = saved["moe_router_score_function"]
        saved.refuse_if(score_function not in SCORE_FUNCTIONS, "moe_router_score_function")
        groups = _groups(saved["moe_router_num_groups"], saved["moe_router_group_topk"])
        return cls(score_function, saved.biased, saved["moe_router_topk_scaling_factor"] or 1.0, *groups)

    @classmethod
    def of_own_class(cls, keys: Keys) -> Self:
        router = keys.section("router")
        router.require("score_function", *SCORE_FUNCTIONS)
        routing = cls(
            router.get("score_function", str),
            router.get("biased", bool),
            router.get("scaling_factor", float),
            *_groups(router.size("groups", None), router.size("groups_per_token", None)),
        )
        router.refuse_the_rest()
        return routing

    @classmethod
    def of_deepseek(cls, keys: Keys, topk: int) -> Self:
        keys.require("scoring_func", "sigmoid")
        keys.require("topk_method", "noaux_tc")
        groups = _groups(keys.size("n_group"), keys.size("topk_group"))
        routing = cls("sigmoid", True, keys.get("routed_scaling_factor", float), *groups)
        if not routing.is_deepseeks(topk):
            keys.refuse(
                "topk_group",
                f"transformers ranks a group by its best {BEST_OF_A_GROUP} experts, and Megatron by "
                f"num_experts_per_tok // topk_group = {topk // keys.size('topk_group')}",
            )
        return routing

    def is_deepseeks(self, topk: int) -> bool:
        kept = self.groups_per_token
        return self.score_function == "sigmoid" and (not kept or topk // kept == BEST_OF_A_GROUP)

    def flags(self, keys: Keys, topk: int, normalises_by_default: bool) -> dict[str, Any]:
        """Megatron's flags, without the two that a balancer has a say in: the scores and the bias."""
        normalises = keys.get("norm_topk_prob", bool, normalises_by_default)
        if not self.scaling_factor:
            keys.refuse("routed_scaling_factor", "it must be positive")
        flags = {
            "moe_router_topk_scaling_factor": None if self.scaling_factor == 1 else self.scaling_factor,
            "moe_router_num_groups": self.groups,
            "moe_router_group_topk": self.groups_per_token,
        }
        if self.score_function == "softmax":
            return flags | {"moe_router_pre_softmax": not normalises}
        if normalises != (topk > 1):
            reason = "Megatron normalises sigmoid weights just when a token has more than one expert"
            keys.refuse("norm_topk_prob", reason)
        return flags

    def as_own_class(self) -> dict[str, Any]:
        return {"router": asdict(self)}

    def as_deepseek(self) -> dict[str, Any]:
        return {
            "scoring_func": "sigmoid",  # vLLM and SGLang read this and the next
            "topk_method": "noaux_tc",
            "routed_scaling_factor": self.scaling_factor,
            "n_group": self.groups or 1,
            "topk_group": self.groups_per_token or 1,
        }


def normalises(saved: Saved) -> bool:
    """Whether the weights of a token's experts sum to 1 before scaling: transformers' `norm_topk_prob`."""
    if saved["moe_router_score_function"] == "softmax":
        return not saved["moe_router_pre_softmax"]
    return bool(saved["moe_router_topk"] > 1)


def _groups(groups: int | None, per_token: int | None) -> tuple[int | None, int | None]:
    """A token that may use every group has no limit."""
    return (groups, per_token) if per_token and per_token != groups else (None, None)
