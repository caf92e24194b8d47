"""DeepSeek-V3's sequence-level loss in the real loop, against equations 17 to 20 of its report."""

import collections
import functools
import re

import numpy as np
import pytest
import torch

from megatron_patches import load_run
from tests.support.training import CP, EP, PP, TP, routers
from tests.training.nano import train
from tests.training.test_documents import MASKING, PADS, padded  # noqa: F401

ALPHA, TOPK = 1e-4, 3
LOSS = ("megatron.moe_router_load_balancing_type=seq_aux_loss", f"megatron.moe_aux_loss_coeff={ALPHA}")
SOFTMAX, BY_TOKEN = "megatron.moe_router_score_function=softmax", "megatron.calculate_per_token_loss=true"
RECOMPUTE = "megatron.recompute_granularity=full"


class LossAlone:
    """Notes what each router sees in the last step, and its gradient when none comes through its output."""

    def on_train_start(self, context):
        self.routers = {(router.is_mtp_layer, router.layer_number): router for router in routers(context)}
        for place, router in self.routers.items():
            router.register_forward_hook(functools.partial(self.note, place))

    def on_train_step_start(self, context):
        self.seen = collections.defaultdict(list)
        self.weights = {place: router.weight.detach().clone() for place, router in self.routers.items()}

    def note(self, place, router, args, output):
        if output[0].requires_grad:
            output[0].register_hook(torch.zeros_like)
            real = torch.ones(args[0].shape[:2], dtype=torch.bool) if args[1] is None else ~args[1]
            self.seen[place].append((args[0].detach().clone(), real))

    def on_train_step_end(self, context):
        self.result = {
            place: (self.weights[place], router.weight.main_grad.clone(), list(self.seen[place]))
            for place, router in self.routers.items()
        }


def sequence_loss(x_TH, weight_EH, softmax):
    logits_TE, experts = x_TH.double() @ weight_EH.T, len(weight_EH)
    s_TE = logits_TE.softmax(-1) if softmax else logits_TE.sigmoid()
    f_E = (
        experts / (TOPK * len(x_TH)) * s_TE.topk(TOPK).indices.flatten().bincount(minlength=experts).double()
    )
    p_E = (s_TE / s_TE.sum(-1, keepdim=True)).mean(0)
    return (f_E * p_E).sum()


def sequences(ranks, split_by_token):
    """Each sequence's real tokens, from the ranks that hold one router."""
    for calls in zip(*(seen for *_, seen in ranks), strict=True):
        x_SBH, real_SB = (torch.cat(part, 0 if split_by_token else 1) for part in zip(*calls, strict=True))
        yield from (x_SBH[real_SB[:, each], each] for each in range(x_SBH.shape[1]))


def matrix(*flags, ranks=1):
    return pytest.param(flags, ranks, marks=pytest.mark.matrix)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ((SOFTMAX, "balancer=quantile"), 1),
        ((PADS, CP, "balancer=sign"), 2),
        ((PADS, TP, BY_TOKEN, "kernels=megatron"), 2),
        matrix(PADS, PP, RECOMPUTE, "balancer=smebu", ranks=2),
        matrix(PADS, EP, MASKING, SOFTMAX, "balancer=rms", ranks=2),
        matrix(TP, CP, "balancer=frozen", ranks=4),
        matrix(PADS, CP, BY_TOKEN, "balancer=tests.support.own_rule.ScoreDrift", ranks=2),
        matrix(PADS, SOFTMAX, "balancer=adaptive"),
    ],
    ids=str,
)
def test_value_and_gradient_are_the_reports(tmp_path, padded, flags, ranks):  # noqa: F811
    short = (
        "megatron.train_iters=2",
        "megatron.clip_grad=0",
        "megatron.log_interval=1",
        "megatron.bf16=false",
    )
    outcome = train(tmp_path, *padded, *LOSS, *short, *flags, probe=LossAlone(), ranks=ranks).ok()
    places, values, lengths = sorted({place for rank in outcome.results for place in rank}), [], set()
    assert [is_mtp for is_mtp, _ in places] == [False, False, True]
    for place in places:
        holders = [rank[place] for rank in outcome.results if place in rank]
        weight_EH = holders[0][0].double().requires_grad_()
        tokens = list(sequences(holders, split_by_token=EP not in flags))
        sizes = torch.tensor([len(x_TH) if BY_TOKEN in flags else 1 for x_TH in tokens])
        losses = torch.stack([sequence_loss(x_TH, weight_EH, SOFTMAX in flags) for x_TH in tokens])
        if place == places[0]:
            total = sizes.sum()  # MTP has a token less in each sequence, and the same divisor
        (expected,) = torch.autograd.grad(ALPHA * (losses * sizes).sum() / total, weight_EH)
        for _, gradient, _ in holders:
            np.testing.assert_allclose(gradient, expected, atol=1e-4 * expected.abs().max(), rtol=0)
        values.append(losses.mean().item())
        lengths |= set(map(len, tokens))
    assert (len(lengths) > 2) == (PADS in flags)
    assert load_run(tmp_path).bias[-1].any() == ("balancer=frozen" not in flags)
    if BY_TOKEN not in flags:
        log = (tmp_path / "logs" / f"rank{ranks - 1}.log").read_text()
        logged = re.findall(r"seq_load_balancing_loss: (\S+)", log)[-1]
        assert float(logged) == pytest.approx(np.mean(values), rel=1e-5)
