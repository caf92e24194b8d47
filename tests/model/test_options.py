"""Our layers treat initialisation, dropout and weight decay as Megatron's own do."""

import torch

from tests.support.training import TP
from tests.training.nano import train


class Weights:
    def on_train_start(self, context):
        named = context.model[0].named_parameters()
        self.result = {
            name: (w.detach().clone(), getattr(w, "tensor_model_parallel", False)) for name, w in named
        }


def test_tensor_parallel_ranks_draw_their_own_slices_and_the_same_copies(tmp_path):
    flags = (TP, "megatron.expert_tensor_parallel_size=2", "megatron.softmax_type=learnable")
    first, second = train(tmp_path, *flags, "megatron.train_iters=1", ranks=2, probe=Weights()).ok().results
    drawn = {name: is_sliced for name, (weight, is_sliced) in first.items() if weight.unique().numel() > 1}
    assert any("conv1d" in name for name in drawn) and any("softmax_offset" in name for name in drawn)
    assert {name: not torch.equal(first[name][0], second[name][0]) for name in drawn} == drawn


class Decay:
    def on_train_start(self, context):
        from megatron.core.tensor_parallel import get_cuda_rng_tracker

        groups = context.optimizer.param_groups
        decay = {id(weight): group["weight_decay"] for group in groups for weight in group["params"]}
        self.result = {name: decay[id(weight)] for name, weight in context.model[0].named_parameters()}
        self.generators = lambda: (
            torch.get_rng_state(),
            get_cuda_rng_tracker().get_states()["model-parallel-rng"],
        )
        self.before = self.generators()

    def on_train_step_end(self, context):
        self.result["moved"] = [
            not torch.equal(*pair) for pair in zip(self.before, self.generators(), strict=True)
        ]


def test_every_norm_takes_its_weight_decay_and_attention_drops_out_with_its_ranks_generator(tmp_path):
    flags = ("rmsnorm_weight_decay_mult=0.5", "attention_dropout=0.5", "train_iters=1")
    (decay,) = train(tmp_path, *(f"megatron.{flag}" for flag in flags), probe=Decay()).ok().results
    assert decay.pop("moved") == [False, True]
    norms = {name for name in decay if name.endswith(("norm.weight", "norm_weight"))}
    assert norms and {name for name, value in decay.items() if value == 0.05} == norms


def test_a_fusion_of_another_gate_is_refused(tmp_path):
    train(tmp_path, "megatron.gdn_gated_output_norm_fusion=true").refused("is for a SiLU gate")
