"""Learn what a router does by running a copy of it on made-up weights. No model is known by its name."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from megatron_patches.integrations.forward_passes import tensors_in

BIAS_NAMES = ("e_score_correction_bias", "expert_bias")
SCORE_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "softmax": lambda logits: logits.softmax(-1),
    "sqrtsoftplus": lambda logits: F.softplus(logits).sqrt(),
    "logits": lambda logits: logits,
}
TOKENS = 64


@dataclass(frozen=True)
class Routing:
    """What a router does, and where its results are among the tensors that it returns."""

    experts: int
    topk: int
    chosen_at: int
    logits_at: int | None
    #: A key of `SCORE_FUNCTIONS`, or "unknown".
    score_function: str
    uses_bias: bool
    is_group_limited: bool


def probe(module: nn.Module, experts: int) -> Routing | None:
    """None unless the module takes hidden states and returns the indices of each token's experts.

    It works on sharded weights too, and leaves the module, its hooks and torch's generator alone.
    """
    chance = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=chance, dtype=torch.float32, device="cpu")

    weights = {name: noise(*each.shape) / (1, *each.shape)[-1] ** 0.5 for name, each in _tensors(module)}
    sizes = dict.fromkeys(size for each in weights.values() if each.dim() == 2 for size in each.shape[::-1])
    for hidden in (noise(*batch, TOKENS, size) for size in sizes for batch in ((), (1,))):
        # Any error means that this is not a router, or not the shape of its input.
        with contextlib.suppress(Exception), torch.random.fork_rng([]), torch.no_grad():
            return _observe(module, weights, hidden, 0.1 * noise(experts))
    return None


def route(module: nn.Module, hidden: Tensor, bias_E: Tensor, weights: dict[str, Tensor] | None = None) -> Any:
    """The tensors that the router would return with this bias, and with its own weights or these."""
    tensors = dict(_tensors(module)) if weights is None else weights
    tensors = {
        name: bias_E.view(each.shape) if name.endswith(BIAS_NAMES) else each for name, each in tensors.items()
    }
    names = list(inspect.signature(type(module).forward).parameters)[2:]
    arguments = {name: bias_E for name in names if "bias" in name}
    return list(tensors_in(_stand_in(module, tensors, "").forward(hidden, **arguments)))


def _observe(module: nn.Module, weights: dict[str, Tensor], hidden: Tensor, bias_E: Tensor) -> Routing:
    experts = len(bias_E)
    with _TopKInputs() as ranked:
        returned = enumerate(route(module, hidden, bias_E, weights))
    results = {i: each.reshape(TOKENS, -1) for i, each in returned if each.shape[:-1].numel() == TOKENS}
    (chosen_at,) = (i for i, each in results.items() if each.dtype in (torch.int32, torch.int64))
    chosen_TK = results[chosen_at].long()
    keys = [each.reshape(TOKENS, -1) for each in ranked.inputs if each.numel() == TOKENS * experts]
    logits = {i: each for i, each in results.items() if each.shape[1] == experts and i != chosen_at}
    logits_at, score_function, is_group_limited = None, "unknown", False
    for at, name in ((at, name) for at in logits for name in SCORE_FUNCTIONS):
        biased_TE = SCORE_FUNCTIONS[name](logits[at].float()) + bias_E
        expected_TK = biased_TE.gather(1, chosen_TK)
        if any(torch.allclose(each.float().gather(1, chosen_TK), expected_TK, atol=1e-5) for each in keys):
            logits_at, score_function = at, name
            best_TK = biased_TE.topk(chosen_TK.shape[1]).values
            is_group_limited = bool((expected_TK.amin(-1) < best_TK.amin(-1) - 1e-5).any())
            break
    lifted_E = 100 * F.one_hot(torch.tensor(experts - 1), experts).float()
    uses_bias = bool((route(module, hidden, lifted_E, weights)[chosen_at] == experts - 1).sum() == TOKENS)
    topk = chosen_TK.shape[1]
    return Routing(experts, topk, chosen_at, logits_at, score_function, uses_bias, is_group_limited)


class _TopKInputs(TorchFunctionMode):
    """Notes what is ranked, which shows the scores that a router does not return."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.topk, Tensor.topk) and args:
            self.inputs.append(args[0].clone())
        return function(*args, **(kwargs or {}))


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _stand_in(module: nn.Module, tensors: dict[str, Tensor], prefix: str) -> nn.Module:
    """A module of the same class and settings, in evaluation mode, with these tensors and no hooks."""
    copy = object.__new__(type(module))
    nn.Module.__init__(copy)
    own = vars(module)
    settings = {name: own[name] for name in own.keys() - vars(copy).keys() if not hasattr(nn.Module, name)}
    vars(copy).update(settings, training=False)
    for name, child in module.named_children():
        copy.add_module(name, _stand_in(child, tensors, f"{prefix}{name}."))
    # What remains are the parameters and buffers, also those that are None.
    for name in set(dir(module)) - set(dir(copy)):
        vars(copy)[name] = tensors.get(prefix + name)
    return copy
