"""A config that extends model.yaml goes on from the model's own loss and bias."""

import contextlib
import shutil

import numpy as np
import pytest
import torch

from megatron_patches import load_run
from megatron_patches.balancers import BALANCERS
from megatron_patches.config import load_config
from megatron_patches.data.prepare import prepare
from tests.data.conftest import write_jsonl
from tests.export.support import chat_tokenizer, exported, load, saved_weights
from tests.export.test_command import config_of
from tests.export.test_tokenizer import tokenizer_of
from tests.importer.support import assert_same_tensors, edit_json, imported, write_weights
from tests.importer.test_round_trip import QUICK, logits
from tests.model.families import MODELS
from tests.support.oracles import checkpoint, saved_tensors
from tests.support.ranks import on_ranks
from tests.support.training import CP, EP, PP, TP, routers, train
from tests.training import nano

SETTINGS = (
    "megatron: {seq_length: 32, global_batch_size: 4, micro_batch_size: 2, train_iters: 1, eval_iters: 0}"
)
STILL = ("balancer=frozen", "megatron.lr=0")


def extending(base, data, folder):
    (file := folder / "my.yaml").write_text(f"extends: {base}/model.yaml\ndata: {data}\n{SETTINGS}\n")
    return str(file)


class FirstStep:
    """The tokens and labels of step 1, and the biases that it routes with."""

    def on_train_start(self, context):
        self.result = batches, _ = (
            [],
            [None if r.expert_bias is None else r.expert_bias.clone() for r in routers(context)],
        )

        def note(model, args, kwargs):
            batches.append((args[0] if args else kwargs["input_ids"], kwargs["labels"]))

        context.model[0].register_forward_pre_hook(note, with_kwargs=True)


@pytest.fixture(scope="session")
def batch(model, data, tmp_path_factory):
    """Every run here reads it first."""
    folder = tmp_path_factory.mktemp("batch")
    config = extending(model("qwen3").base, data, folder)
    batches, _ = train(folder / "run", config=config, probe=FirstStep()).ok().results[0]
    return [torch.cat(part) for part in zip(*batches, strict=True)]


@torch.no_grad()
def assert_starts_at_its_loss(run, source, batch):
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, experts_implementation="eager"
    )
    expected = torch.nn.functional.cross_entropy(reference(batch[0]).logits.mT, batch[1]).item()
    print("loss:", load_run(run).lm_loss[0], "transformers:", expected)
    assert load_run(run).lm_loss[0] == pytest.approx(expected, rel=2e-6)


def matrix(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


QUICK_BALANCERS = [("deepseek", "id"), ("glm air", "aux_loss"), ("qwen3-next", "quantile")]


@pytest.mark.parametrize(
    ("name", "balancer"),
    [
        *QUICK_BALANCERS,
        *(
            matrix(name, rule)
            for name in ("glm air", "qwen3")
            for rule in BALANCERS
            if (name, rule) not in QUICK_BALANCERS
        ),
        *(matrix(name, "sign") for name in MODELS if name not in ("glm air", "qwen3")),
    ],
)
def test_any_balancer_starts_from_the_models_loss_and_bias(model, data, batch, tmp_path, name, balancer):
    made = model(name, **QUICK.get(name, {}))
    config = extending(made.base, data, tmp_path)
    _, biases = (
        train(tmp_path / "run", f"balancer={balancer}", config=config, probe=FirstStep()).ok().results[0]
    )
    assert_starts_at_its_loss(tmp_path / "run", made.source, batch)
    theirs = [value for key, value in sorted(saved_weights(made.source).items()) if "e_score" in key]
    if theirs:
        assert torch.equal(torch.stack(biases), torch.stack(theirs))
    else:
        assert all(bias is None or not bias.any() for bias in biases)


SPLIT = "megatron.decoder_last_pipeline_num_layers=1"
LAYOUTS = {
    "tp-ep": (2, TP, EP, "megatron.use_distributed_optimizer=true"),
    "pp": (2, PP, SPLIT),
    "cp": (2, CP),
    "sliced-stock-experts": (2, TP, "megatron.expert_tensor_parallel_size=2", "kernels=megatron"),
    "tp-pp-ep": (4, TP, PP, SPLIT, EP),
}
QUICK_LAYOUTS = [("deepseek", "tp-ep"), ("qwen3", "pp")]
FAMILIES = ("deepseek", "glm air", "qwen3", "qwen3-next")


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *QUICK_LAYOUTS,
        *(matrix(n, each) for n in FAMILIES for each in LAYOUTS if (n, each) not in QUICK_LAYOUTS),
    ],
)
def test_any_layout_starts_there_and_gives_the_tensors_back(model, data, batch, tmp_path, name, layout):
    made, (ranks, *flags) = model(name, mtp=True) if name != "qwen3" else model(name), LAYOUTS[layout]
    train(tmp_path / "run", *STILL, *flags, config=extending(made.base, data, tmp_path), ranks=ranks).ok()
    assert_starts_at_its_loss(tmp_path / "run", made.source, batch)
    out = exported(tmp_path / "run", tmp_path / "out")
    assert config_of(out)["model_type"] == config_of(made.source)["model_type"]
    if name != "qwen3-next":  # Megatron holds one of its norms less 1, which rounds
        assert_same_tensors(out, made.source)
    torch.testing.assert_close(saved_weights(out), saved_weights(made.source), atol=1e-7, rtol=0)


def test_the_folder_may_move_or_go(model, data, batch, tmp_path):
    made, run = model("qwen3"), tmp_path / "run"
    base = shutil.copytree(made.base, tmp_path / "base")
    train(run, "balancer.ki=0.3", config=extending("base", data, tmp_path)).ok()
    assert_starts_at_its_loss(run, made.source, batch)

    base = base.rename(tmp_path / "it's moved")
    again = train(run, "balancer.ki=0.3", "megatron.train_iters=2", config=extending(base, data, tmp_path))
    assert "resuming after step 1" in again.ok().output
    shutil.rmtree(base)
    train(run, "megatron.train_iters=3", config=str(run)).ok()
    train(later := tmp_path / "later", *STILL, f"megatron.pretrained_checkpoint={run}", config=str(run)).ok()
    shutil.rmtree(run)

    # With a bias, only our class computes it. The rest is still the imported model's.
    out = exported(later, tmp_path / "out")
    assert config_of(out)["model_type"] == "id_balancing_qwen3_moe"
    assert config_of(out).items() >= {"vocab_size": 320, "max_position_embeddings": 256}.items()
    assert tokenizer_of(out)("a") == tokenizer_of(made.source)("a") and tokenizer_of(out).chat_template
    second = extending(imported(out, tmp_path / "second"), data, tmp_path)
    train(tmp_path / "third", *STILL, config=second).ok()
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(load(out)(batch[0]).logits.mT, batch[1])
    np.testing.assert_allclose(load_run(tmp_path / "third").lm_loss[0], loss, rtol=2e-6)
    assert (logits(out, trust_remote_code=True) - logits(made.source)).abs().max() > 0.1


def _default_folder(config, folder):
    from megatron_patches.megatron_args.default_folder import in_its_folder

    with contextlib.chdir(folder):
        return in_its_folder(load_config(config)).run.dir


def test_a_default_folder_is_found_after_a_move_and_refuses_another_model(model, data, tmp_path):
    base = shutil.copytree(model("qwen3").base, tmp_path / "base")
    config = extending(base, data, tmp_path)
    train(run := tmp_path / on_ranks(_default_folder, config, tmp_path).ok().results[0], config=config).ok()
    config = extending(base := base.rename(tmp_path / "moved"), data, tmp_path)
    assert tmp_path / on_ranks(_default_folder, config, tmp_path).ok().results[0] == run
    shutil.copyfile(model("deepseek", mtp=True).base / "import.json", base / "import.json")
    train(run, config=config).refused("started_from")


def test_data_with_another_tokenizer_is_refused(model, tmp_path):
    texts = [" ".join(f"{n * n}xyz" for n in range(400))] * 120
    other = chat_tokenizer(tmp_path / "other", texts)  # of the same size
    prepare([write_jsonl(tmp_path / "corpus.jsonl", texts)], tmp_path / "data", str(other), workers=1)
    config = extending(base := model("qwen3").base, tmp_path / "data", tmp_path)
    train(tmp_path / "run", config=config).refused("tokenizer does not fit", f"--tokenizer {base}")
    assert not (tmp_path / "run").exists()


def test_our_own_export_goes_on_with_the_data_that_it_had(shared, tmp_path):
    """Its tokenizer is now another file, and it has an MTP module."""
    out = exported(shared(), tmp_path / "out")
    assert any(name.startswith("mtp.") for name in saved_weights(out))
    config = extending(imported(out, tmp_path / "base"), "builtin", tmp_path)
    train(tmp_path / "run", *STILL, "run.loads_every=1", config=config).ok()
    same = ("megatron.train_iters=1", "megatron.eval_iters=0", "megatron.split=99,1,0", "megatron.min_lr=0")
    direct = nano.trained(tmp_path / "direct", f"megatron.pretrained_checkpoint={shared()}", *STILL, *same)
    assert load_run(tmp_path / "run").lm_loss[0] == pytest.approx(direct.lm_loss[0], rel=1e-6)
    assert np.array_equal(load_run(tmp_path / "run").counts[-1], direct.counts[-1])


@pytest.mark.te
@pytest.mark.parametrize("name", FAMILIES)
def test_transformer_engines_layers_load_it(model, data, batch, tmp_path, name):
    made = model(name, mtp=name != "qwen3")
    flags = (
        "megatron.attention_backend=unfused",
        "megatron.apply_rope_fusion=false",
    )  # Triton's is slow here
    train(tmp_path / "run", *STILL, *flags, config=extending(made.base, data, tmp_path), te=True).ok()
    assert_starts_at_its_loss(tmp_path / "run", made.source, batch)
    torch.testing.assert_close(
        saved_weights(exported(tmp_path / "run", tmp_path / "out")),
        saved_weights(made.source),
        atol=1e-7,
        rtol=0,
    )


def test_plan_takes_it(model, data, tmp_path):
    config = extending(model("deepseek", mtp=True).base, data, tmp_path)
    assert "MTP" in on_ranks(_plan, config, tmp_path).ok().output


def _plan(config, folder):
    from megatron_patches.plan import print_plan

    print_plan(load_config(config, [f"run.dir={folder}/run", EP]), gpus=2, gpu_memory=79, flags=False)


@pytest.mark.matrix
def test_a_vocabulary_that_ranks_cannot_share_is_refused_or_padded(model, data, tmp_path):
    source = shutil.copytree(model("qwen3").source, tmp_path / "hf")
    edit_json(source / "config.json", vocab_size=305)
    write_weights(
        source, {k: v[:305].clone() if len(v) == 320 else v for k, v in saved_weights(source).items()}
    )
    config = extending(imported(source, tmp_path / "base"), data, tmp_path)
    train(tmp_path / "run", TP, config=config, ranks=2).refused("vocab")
    train(tmp_path / "run", *STILL, TP, "megatron.padded_vocab_size=306", config=config, ranks=2).ok()
    assert not saved_tensors(checkpoint(tmp_path / "run", 1), "output_layer")["output_layer.weight"][
        305
    ].any()
    assert_same_tensors(exported(tmp_path / "run", tmp_path / "out"), source)
