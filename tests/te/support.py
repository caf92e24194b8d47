"""Train from the same weights with and without Transformer Engine, and compare all that is recorded."""

import numpy as np

from megatron_patches import load_run
from tests.support import oracles
from tests.support.training import CP, EP, PP, TP, train

#: Adam's state under the weights' own names, and a checkpoint after every step.
EVERY_STEP = (
    *("megatron.dist_ckpt_optim_fully_reshardable=true", "megatron.save_interval=1"),
    *("megatron.save_retain_interval=null", "megatron.train_iters=3"),
    "megatron.adam_eps=1e-5",  # at 1e-8, a gradient that cancels to its rounding error gets a whole step
)


class Libraries:
    """The names of Transformer Engine's classes among the model's modules and the optimizers."""

    def on_train_start(self, context):
        optimizers = getattr(context.optimizer, "chained_optimizers", [context.optimizer])
        parts = [module for chunk in context.model for module in chunk.modules()]
        parts += [wrapper.optimizer for wrapper in optimizers]
        kinds = {kind for part in parts for kind in type(part).__mro__}
        self.result = {kind.__name__ for kind in kinds if kind.__module__.startswith("transformer_engine")}


def classes_used(folder, *overrides, **options):
    return set().union(*train(folder, *overrides, probe=Libraries(), **options).ok().results)


def relative_errors(ours, theirs):
    assert ours and ours.keys() == theirs.keys()
    return {
        key: float((ours[key].double() - value).norm() / value.double().norm().clamp(min=1e-30))
        for key, value in theirs.items()
    }


def assert_close(ours, theirs, tolerance):
    errors = relative_errors(ours, theirs)
    print("largest error:", max(errors.values()))
    assert {key: error for key, error in errors.items() if not error < tolerance} == {}


def first_gradients(folder):
    """After one step, Adam's first moment is a tenth of each weight's clipped gradient."""
    saved = oracles.saved_tensors(oracles.checkpoint(folder, 1), ".exp_avg.")
    # Megatron's own MoE layer saves this norm under one name with TE and another without, and loads both.
    return {key.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"): saved[key] for key in saved}


def assert_same_steps(folder, other, loss=1e-5):
    ours, theirs = load_run(folder), load_run(other)
    assert ours.steps.tolist() == theirs.steps.tolist()
    np.testing.assert_allclose(ours.lm_loss, theirs.lm_loss, rtol=loss)
    np.testing.assert_allclose(ours.grad_norm, theirs.grad_norm, rtol=100 * loss)
    # Rounding may flip a tie: one assignment in a router's step.
    assert (np.abs(ours.counts - theirs.counts).sum(-1) <= 2).all()


def compare_with_own_layers(folder, *overrides, ranks=1, te_only=(), **options):
    """Returns the names of TE's classes that ran."""
    one_rank = [f"{size[:-1]}1" for size in (EP, PP, TP, CP)]
    train(folder / "seed", *overrides, *one_rank, "megatron.train_iters=1", te=True, **options).ok()
    common = (*overrides, *EVERY_STEP, f"megatron.pretrained_checkpoint={folder / 'seed'}")
    used = classes_used(folder / "te", *common, *te_only, ranks=ranks, te=True, **options)
    assert classes_used(folder / "own", *common, ranks=ranks, **options) == set()
    assert_same_steps(folder / "te", folder / "own")
    np.testing.assert_array_equal(load_run(folder / "te").counts[0], load_run(folder / "own").counts[0])
    assert_close(first_gradients(folder / "te"), first_gradients(folder / "own"), 1e-3)
    return used
