"""Each family is exported as transformers' own class where that computes the model, and else as ours."""

import pytest
import torch

from tests.cluster.support import ROOT
from tests.export.support import Observe, assert_computes, exported, saved_weights
from tests.export.test_command import config_of
from tests.export.test_parity import megatron
from tests.support.training import train

STRONG = "balancer.ki=0.3"
BY_TWO = megatron(moe_router_topk=4, moe_router_num_groups=4, moe_router_group_topk=2, num_experts=16)
BY_ONE = megatron(moe_router_topk=2, moe_router_num_groups=4, moe_router_group_topk=2)
CASES = {
    "DeepSeek with a bias": ("deepseek-v3", True, STRONG, *BY_TWO),
    "Qwen3 with a bias": ("qwen3-moe", False, STRONG),
    "GLM with a bias": ("glm-4.5", True, STRONG),
    "Qwen3 without a bias": ("qwen3-moe", True, "balancer=aux_loss"),
    "GLM without a bias": ("glm-4.5", True, "balancer=none"),
    "GLM with softmax": ("glm-4.5", False, STRONG, "megatron.moe_router_score_function=softmax"),
    "DeepSeek with groups ranked by one": ("deepseek-v3", False, STRONG, *BY_ONE),
    "DeepSeek with another epsilon": (
        "deepseek-v3",
        False,
        STRONG,
        "megatron.attention_latent_norm_epsilon=0.1",
    ),
}


@pytest.mark.parametrize(
    "case", [*list(CASES)[:2], *(pytest.param(c, marks=pytest.mark.matrix) for c in list(CASES)[2:])]
)
def test_the_export_computes_the_live_model(tmp_path, case):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    family, is_stock, *flags = CASES[case]
    config, steps = str(ROOT / f"tests/model/{family}.yaml"), megatron(train_iters=2, eval_iters=0)
    expected = train(tmp_path / "run", *steps, *flags, config=config, probe=Observe(True)).ok().results[0]
    out = exported(tmp_path / "run", tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=not is_stock)
    assert (
        type(model).__module__.startswith("transformers.models.") == is_stock != bool(list(out.glob("*.py")))
    )
    assert_computes(model, expected)
    if is_stock:
        assert AutoTokenizer.from_pretrained(out, trust_remote_code=False)("a</s>").input_ids[-1] == 1
    if family != "qwen3-moe":
        weights, mtp = saved_weights(out), f"model.layers.{config_of(out)['num_hidden_layers']}."
        assert config_of(out)["num_nextn_predict_layers"] == 1 and f"{mtp}eh_proj.weight" in weights
        assert torch.equal(weights[f"{mtp}shared_head.head.weight"], weights["lm_head.weight"])
