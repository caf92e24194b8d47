"""An export in transformers: generation, dtypes, saving again, and the loads that must fail."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from tests.balancing.test_cases import Preset, forced
from tests.export.support import TOKENS, assert_computes, exported, gates, load, saved_weights

GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}


def generate(model, tokens, mask=None, **options):
    mask = torch.ones_like(tokens) if mask is None else mask
    result = model.generate(tokens, attention_mask=mask, **GREEDY, **options)
    return result.sequences[:, tokens.shape[1] :], torch.stack(result.logits, 1)


def assert_same_generation(ours, theirs):
    assert torch.equal(ours[0], theirs[0])
    torch.testing.assert_close(ours[1], theirs[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generation_is_the_same_with_a_cache_and_with_left_padding(each_seed, attention):
    model, prompts = load(each_seed.out, attn_implementation=attention), TOKENS[:, :9]
    assert_same_generation(generate(model, prompts), generate(model, prompts, use_cache=False))

    lengths = (9, 2)
    alone = [generate(model, prompts[[i], -n:], use_cache=False) for i, n in enumerate(lengths)]
    mask = (torch.arange(9, 0, -1) <= torch.tensor(lengths)[:, None]).long()
    for options in ({}, {"use_cache": False}, {"cache_implementation": "static"}):
        padded = generate(model, prompts, mask, **options)
        assert_same_generation(padded, [torch.cat(parts) for parts in zip(*alone, strict=True)])


def test_a_forward_pass_continues_its_cache(each_seed):
    model = load(each_seed.out)
    with torch.no_grad():
        logits = model(TOKENS[:, 40:], cache=model(TOKENS[:, :40]).cache).logits
    torch.testing.assert_close(logits, each_seed.expected[0][:, 40:], atol=1e-4, rtol=0)


def test_transformers_features_still_work(each_seed):
    model = load(each_seed.out, attn_implementation="eager")
    assert model.config._experts_implementation != "eager"
    wanted = {f"output_{kind}": True for kind in ("router_logits", "hidden_states", "attentions")}
    result = model(TOKENS, labels=TOKENS, **wanted)
    assert [len(result[kind]) for kind in ("router_logits", "hidden_states", "attentions")] == [2, 3, 1]
    plain = torch.nn.functional.cross_entropy(each_seed.expected[0][:, :-1].mT, TOKENS[:, 1:])
    assert result.loss.item() == pytest.approx(plain.item(), rel=1e-5)
    result.loss.backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []
    assert_computes(load(each_seed.out, experts_implementation="eager", device_map="cpu"), each_seed.expected)


def test_saving_and_loading_again_keeps_the_model(each_seed, tmp_path):
    load(each_seed.out).save_pretrained(tmp_path)
    assert_computes(load(tmp_path), each_seed.expected)


def test_biases_7_001_and_7_002_stay_distinct(tmp_path):
    flags = ("megatron.seq_length=100", "megatron.global_batch_size=1", "megatron.bf16=true")
    forced(tmp_path / "run", "frozen", Preset([7, 7.001, 7.002, 7], 100 * [0]), *flags)
    bias, out = torch.tensor([7, 7.001, 7.002, 7]), exported(tmp_path / "run", tmp_path / "out")

    def check(model, dtype):
        assert model.dtype == dtype and model(TOKENS[:1, :4]).logits.dtype == dtype
        for gate in gates(model):
            assert gate.expert_bias.dtype == torch.float32 and torch.equal(gate.expert_bias, bias)
            assert gate(torch.zeros(1, gate.hidden_dim, dtype=dtype))[2].tolist() == [[2]]

    assert torch.equal(saved_weights(out)["model.layers.0.mlp.gate.expert_bias"], bias)
    check(load(out, dtype=torch.bfloat16), torch.bfloat16)
    check(load(exported(tmp_path / "run", tmp_path / "half", dtype="fp16")), torch.float16)
    model = load(out, dtype=torch.float32)
    check(model.to(torch.bfloat16), torch.bfloat16)
    check(model.half(), torch.float16)
    model.save_pretrained(tmp_path / "again")
    check(load(tmp_path / "again"), torch.float16)
    assert gates(model.to("meta", torch.bfloat16))[0].expert_bias.is_meta


def test_any_dtype_and_autocast_leave_the_router_in_fp32(each_seed):
    name = "model.layers.0.mlp.gate.expert_bias"
    assert torch.equal(
        load(each_seed.out, dtype=torch.bfloat16).state_dict()[name], saved_weights(each_seed.out)[name]
    )
    gate, x = gates(load(each_seed.out))[0], torch.randn(5, 48)
    with torch.autocast("cpu", torch.bfloat16):
        logits = gate(x)[0]
    assert torch.equal(logits, gate(x)[0])


@pytest.mark.parametrize(
    ("architecture", "stock"), [("qwen3.8-next", "Qwen4Exp"), ("qwen3-next", "Qwen3Next")]
)
def test_a_stock_class_refuses_the_weights(seed, tmp_path, architecture, stock):
    import transformers

    stock, out = getattr(transformers, f"{stock}ForCausalLM"), seed(architecture).out
    with pytest.raises((RuntimeError, TypeError)):
        stock.from_pretrained(out)
    # Also once someone has made the config acceptable to it.
    edited = shutil.copytree(out, tmp_path / "edited")
    config = json.loads((out / "config.json").read_text()) | {"model_type": stock.config_class.model_type}
    config |= {f"indexer_{name}": 1 for name in ("n_heads", "kv_heads", "budget", "compress_ratio")}
    del config["auto_map"]
    (edited / "config.json").write_text(json.dumps(config | {"indexer_head_dim": 32}))
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(edited)


WITHOUT_OUR_PACKAGE = """
import sys
sys.modules.update(megatron_patches=None, megatron=None, fla=None)
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

out, file = sys.argv[1:]
for options in ({}, {"trust_remote_code": False}):
    try:
        AutoModelForCausalLM.from_pretrained(out, **options)
    except ValueError as error:
        assert "trust_remote_code" in str(error), error
    else:
        sys.exit("It loaded without our router.")
assert AutoTokenizer.from_pretrained(out, trust_remote_code=True).eos_token_id == 1
model = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
torch.save(model(torch.load(file)).logits.detach(), file)
"""


def test_a_new_process_needs_trust_and_not_our_package(seed, tmp_path):
    torch.save(TOKENS, file := tmp_path / "tensor.pt")
    command = [sys.executable, "-c", WITHOUT_OUR_PACKAGE, seed().out, file]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(torch.load(file), seed().expected[0], atol=1e-4, rtol=0)
