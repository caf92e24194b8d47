"""Other models and layouts than the presets', with and without Transformer Engine."""

from pathlib import Path

import pytest

from tests.export import support as export
from tests.export.conftest import own_module_cache  # noqa: F401
from tests.model.test_training import CONFIGS as FAMILIES
from tests.plan.planning import plan
from tests.support.corpus import MASKING, PADS, random_documents, write_corpus
from tests.support.training import CP, EP, PP, TP, train, trained
from tests.te.support import compare_with_own_layers
from tests.training.nano import NANO

pytestmark = pytest.mark.te

STOCK, LATENT = (str(Path(__file__).with_name(f"{name}.yaml")) for name in ("stock", "latent_attention"))
LATENT_EXPERTS = ("megatron.moe_latent_size=8", "megatron.moe_use_norm_before_up_proj=true")
STOCK_KERNELS = ("kernels=megatron", "megatron.moe_grouped_gemm=true", "megatron.moe_permute_fusion=false")


def rare(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.matrix)


@pytest.mark.parametrize(
    ("config", "ranks", "flags"),
    [
        pytest.param(NANO, 2, [TP], id="tp"),
        pytest.param(NANO, 1, ["architecture=qwen3-next", *STOCK_KERNELS], id="qwen3-stock-kernels"),
        pytest.param(LATENT, 1, LATENT_EXPERTS, id="latent"),
        pytest.param(FAMILIES["deepseek-v3"], 1, [], id="deepseek"),
        rare(FAMILIES["deepseek-v3"], 2, [TP, "megatron.q_lora_rank=null"], id="deepseek-tp-whole-queries"),
        rare(FAMILIES["glm-4.5"], 2, [TP], id="glm-tp"),
        rare(FAMILIES["qwen3-moe"], 2, [EP], id="qwen3-moe-ep"),
        rare(LATENT, 2, [TP, *LATENT_EXPERTS], id="latent-tp"),
        rare(LATENT, 4, [PP, EP], id="latent-pp-ep"),
        rare(NANO, 2, [EP, "balancer=adaptive", "megatron.recompute_granularity=full"], id="adaptive"),
        rare(STOCK, 1, ["megatron.normalization=LayerNorm"], id="layer-norm"),
    ],
)
def test_a_model(tmp_path, config, ranks, flags):
    assert "Linear" in compare_with_own_layers(tmp_path, *flags, config=config, ranks=ranks)


def test_grouped_experts_with_biases_learn(tmp_path):
    """Megatron's defaults: they have biases, and refuse its `bias_dropout_fusion`."""
    flags = ("megatron.disable_bias_linear=false", "megatron.bias_swiglu_fusion=false", "megatron.lr=1e-2")
    run = trained(tmp_path, *flags, config=STOCK, te=True)
    assert run.lm_loss[-1] < run.lm_loss[0] and (run.counts.sum(-1) == 4 * 32 * 2).all()


@pytest.mark.matrix
@pytest.mark.parametrize("config", [LATENT, FAMILIES["deepseek-v3"]], ids=["stock", "deepseek"])
def test_latent_attention_with_the_default_fusions(tmp_path, config):
    """The Triton kernels of TE's permutation and of Megatron's rotation, in the interpreter."""
    fusions = ("megatron.moe_permute_fusion=true", "megatron.apply_rope_fusion=true")
    short = ("megatron.seq_length=8", "megatron.micro_batch_size=1", "megatron.global_batch_size=1")
    used = compare_with_own_layers(tmp_path, *short, "kernels=megatron", config=config, te_only=fusions)
    assert "GroupedLinear" in used


@pytest.mark.parametrize(
    ("config", "ranks", "flags"),
    [
        pytest.param(NANO, 1, [PADS], id="qwen"),
        pytest.param(STOCK, 1, [], id="stock"),
        pytest.param(NANO, 2, [CP], id="qwen-cp"),
        rare(STOCK, 2, [TP, PADS], id="stock-tp"),
        rare(FAMILIES["deepseek-v3"], 1, [], id="deepseek"),
    ],
)
def test_documents_stay_apart(tmp_path, config, ranks, flags):
    """tests/training/test_documents.py holds our own layers against each document alone."""
    data = write_corpus(tmp_path / "text", random_documents(pads=3 * (PADS in flags)))
    used = compare_with_own_layers(tmp_path, *data, MASKING, *flags, config=config, ranks=ranks)
    assert "DotProductAttention" in used


@pytest.mark.parametrize("flags", [(), ("architecture=qwen3-next", *STOCK_KERNELS)], ids=["auto", "stock"])
def test_an_export_computes_what_the_live_model_does(tmp_path, flags):
    outcome = train(
        tmp_path / "run", *export.SETTINGS, *flags, config=NANO, probe=export.Observe(True), te=True
    )
    model = export.load(export.exported(tmp_path / "run", tmp_path / "out"))
    export.assert_computes(model, outcome.ok().results[0])


class Weights:
    def on_train_start(self, context):
        self.result = sum(weight.numel() for weight in context.model[0].parameters())


FUSED = "mla_down_proj_fusion=true"
DELTA_NET = "experimental_attention_variant=gdn linear_attention_freq=2 linear_key_head_dim=8"
SPARSE = (
    "experimental_attention_variant=dsa dsa_indexer_n_heads=2 dsa_indexer_head_dim=8 dsa_indexer_topk=4 "
    "dsa_indexer_loss_coeff=0.1 dsa_indexer_rotate_activation=false"
)


@pytest.mark.parametrize(
    ("config", "flags", "needs_te"),
    [
        pytest.param(LATENT, "q_lora_rank=null", "q_lora_rank", id="latent-whole-queries"),
        pytest.param(STOCK, DELTA_NET, "experimental_attention_variant=gdn", id="delta-net"),
        rare(LATENT, SPARSE, "experimental_attention_variant=dsa", id="sparse"),
        rare(
            LATENT,
            f"{FUSED} use_distributed_optimizer=true moe_latent_size=8",
            "mla_down_proj_fusion",
            id="fused",
        ),
        rare(STOCK, "qk_clip=true bf16=true", "qk_clip", id="qk-clip"),
        rare(FAMILIES["deepseek-v3"], "qk_clip=true bf16=true", "qk_clip", id="deepseek-qk-clip"),
    ],
)
def test_a_machine_without_te_plans_a_job_that_needs_it(tmp_path, config, flags, needs_te):
    flags = [f"megatron.{flag}" for flag in (*flags.split(), "train_iters=1")]
    (weights,) = train(tmp_path / "te", *flags, config=config, probe=Weights(), te=True).ok().results
    made = plan(config, *flags, gpus=1)
    assert isinstance(made, dict), made
    assert made["total"] + made["mtp"] == weights
    train(tmp_path / "own", *flags, config=config).refused(needs_te, "needs Transformer Engine")
    assert not (tmp_path / "own").exists()


def test_a_fusion_whose_optimizer_state_megatron_cannot_save_is_refused(tmp_path):
    train(tmp_path / "run", f"megatron.{FUSED}", config=LATENT, te=True).refused(
        "use_distributed_optimizer=true"
    )
    assert "use_distributed_optimizer=true" in plan(LATENT, f"megatron.{FUSED}", gpus=1)
