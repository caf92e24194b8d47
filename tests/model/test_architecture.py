"""With the same weights, our models compute what transformers' do: logits, loss and every gradient."""

import pytest
import torch
import torch.nn.functional as F

from megatron_patches.config import load_config
from tests.model import reference
from tests.model.reference import call, under
from tests.support.ranks import on_ranks
from tests.support.training import MICRO

VOCABULARY = 128
# No two widths are equal, so that a transposed or misplaced block cannot pass. The sequence spans
# several chunks of either side's delta rule, and ends inside one.
SIZES = {
    "num_layers": 4,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_query_groups": 2,
    "kv_channels": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "num_experts": 8,
    "moe_router_topk": 3,
    "moe_ffn_hidden_size": 16,
    "moe_shared_expert_intermediate_size": 40,
    "seq_length": 75,
}
TEXT = torch.randint(VOCABULARY, (2, SIZES["seq_length"] + 1), generator=torch.Generator().manual_seed(0))
TOKENS, LABELS = TEXT[:, :-1], TEXT[:, 1:]
MASK = (LABELS % 7 != 0).float()
POSITIONS = torch.arange(SIZES["seq_length"]).expand_as(TOKENS)
#: Of the largest entry of each tensor. A wrong formula gives errors near 1.
TOLERANCE = 1e-3


def _run_ours(overrides):
    from megatron_patches.hardware import Hardware
    from megatron_patches.train.adapt import adapt_megatron
    from megatron_patches.train.whole_model import build_model

    adapt_megatron(Hardware())
    flags = [f"megatron.{name}={value}" for name, value in SIZES.items()]
    softmax = ("balancer=aux_loss", "balancer.alpha=0")
    config = load_config(
        MICRO, [*flags, f"megatron.padded_vocab_size={VOCABULARY}", "data=null", *softmax, *overrides]
    )
    model = build_model(config, Hardware())
    torch.manual_seed(1)
    for parameter in model.parameters():  # norms too, which start at zero
        parameter.data.normal_(std=0.3 if parameter.dim() == 1 else parameter.shape[-1] ** -0.5)
    with torch.no_grad():
        logits = model(TOKENS, POSITIONS, None)
    loss = (model(TOKENS, POSITIONS, None, labels=LABELS, loss_mask=MASK) * MASK).sum() / MASK.sum()
    loss.backward()
    named = dict(model.named_parameters())
    return (
        logits,
        loss.detach(),
        {n: p.detach() for n, p in named.items()},
        {n: p.grad for n, p in named.items()},
    )


def _masked_loss(logits, labels, mask):
    return (F.cross_entropy(logits.transpose(1, 2), labels, reduction="none") * mask).sum() / mask.sum()


def _mtp_logits(model, weights, streams, layer_inputs):
    """From the backbone's last streams at t and the token at t + 1, the logits of the token at t + 2."""
    own, config = under("mtp.layers.0.", weights), model.config

    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + own[f"{name}.weight"])

    # The last position has no next token; what it gets cannot reach the others.
    embedded = norm(weights["embedding.word_embeddings.weight"][TOKENS.roll(-1, 1)], "enorm")
    from_token, from_stream = own["eh_proj.weight"].chunk(2, dim=1)
    each_stream = norm(streams, "hnorm").chunk(reference.STREAMS, dim=-1)
    streams = torch.cat([embedded @ from_token.T + stream @ from_stream.T for stream in each_stream], dim=-1)
    layer = reference.layer_weights(under("mtp_model_layer.", own), config, 3)
    streams = call(model.model.layers[3], layer, streams, **layer_inputs)
    reader = reference.reader_weights(under("final_layernorm.", own), config)
    return call(model.model.hyper_connection_mixer, reader, streams) @ weights["output_layer.weight"].T


def _error(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


@pytest.mark.parametrize(
    ("architecture", "kernels", "mtp", "extra"),
    [
        ("qwen3.8-next", "auto", False, ()),
        ("qwen3.8-next", "auto", True, ()),
        ("qwen3.8-next", "megatron", True, ("megatron.recompute_granularity=full",)),
        ("qwen3-next", "auto", False, ()),
    ],
)
def test_logits_and_gradients_match_transformers(architecture, kernels, mtp, extra):
    overrides = [f"architecture={architecture}", f"kernels={kernels}", *extra]
    overrides.append(f"megatron.mtp_num_layers={1 if mtp else 'null'}")
    logits, loss, weights, gradients = on_ranks(_run_ours, overrides).ok().results[0]

    weights = {name: weight.double().requires_grad_() for name, weight in weights.items()}
    model, seen = reference.transformers_model(architecture, SIZES, VOCABULARY), {}
    hook = model.model.layers[3].register_forward_hook(
        lambda layer, args, kwargs, output: seen.update(streams=output, layer_inputs=kwargs), with_kwargs=True
    )
    expected = call(model, reference.model_weights(weights, model.config), TOKENS).logits
    hook.remove()
    objective = expected_loss = _masked_loss(expected, LABELS, MASK)
    if mtp:
        ahead = _mtp_logits(model, weights, **seen)[:, :-1]
        objective = expected_loss + 0.1 * _masked_loss(ahead, LABELS[:, 1:], MASK[:, 1:])
    objective.backward()

    errors = {"logits": _error(logits, expected), "loss": _error(loss, expected_loss)}
    errors |= {name: _error(gradients[name], weight.grad) for name, weight in weights.items()}
    print("largest errors:", errors["logits"], max(errors.values()))
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}
