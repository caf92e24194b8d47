"""Counts follow gradients, whatever the loop does around them."""

import copy
import functools
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from megatron_patches import attach, load_run
from megatron_patches.errors import UserError
from tests.integrations.loops import LENGTH, Dispatch, adam, assert_follows, batch, biases, train
from tests.integrations.test_models import Gate
from tests.integrations.tiny_models import tiny_model
from tests.support.oracles import replay_id


@pytest.fixture
def job(tmp_path):
    def make(model=None, rule="id", make_optimizer=adam, **keywords):
        model = tiny_model() if model is None else model
        optimizer = make_optimizer(model)
        attach(model, optimizer, rule, tmp_path, loads_every=1, **keywords)
        return model, optimizer, Dispatch(model)

    return make


def save_products(context, operation, *args, **kwargs):
    saved = operation in (torch.ops.aten.mm.default, torch.ops.aten.topk.default)
    return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, save_products)


@pytest.mark.parametrize(
    "kind",
    [
        None,
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": SELECTIVE},
    ],
)
def test_accumulation_checkpointing_and_pads_leave_the_training_as_it_was(job, tmp_path, kind):
    model, optimizer, dispatch = job(signals_every=1)
    plain = tiny_model()
    if kind:
        model.activation_checkpointing_enable(kind)
    for each in (model, plain):
        each(**batch(7)).loss.backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))
    model.zero_grad()
    train(model, optimizer, dispatch, range(3))
    assert_follows(tmp_path, dispatch.steps, biases(model))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("whole", [True, False])
def test_a_script_can_checkpoint_the_whole_model_or_call_its_layers(job, tmp_path, reentrant, whole):
    model, optimizer, dispatch = job()
    inputs = batch(0, pads=False)
    hidden = model.model.embed_tokens(inputs["input_ids"])

    def forward():
        if whole:
            return checkpoint(
                lambda x: model(inputs_embeds=x, use_cache=False)[0], hidden, use_reentrant=reentrant
            )
        x, positions = hidden, model.model.rotary_emb(hidden, torch.arange(LENGTH)[None])
        for layer in model.model.layers:
            x = checkpoint(
                functools.partial(layer, position_embeddings=positions), x, use_reentrant=reentrant
            )
        return x

    dispatch.counted(forward, inputs).square().mean().backward()
    optimizer.step()
    assert_follows(tmp_path, [dispatch.counts], biases(model))


def test_passes_that_give_no_gradient_count_nothing(job, tmp_path):
    model, optimizer, dispatch = job()
    inputs, reference = batch(0), copy.deepcopy(model)
    torch.save(model, io.BytesIO())
    loss = dispatch.counted(lambda: model(**inputs), inputs).loss
    optimizer.zero_grad()
    model(**batch(1))
    with torch.no_grad():
        model(**batch(2))
    reference(**batch(3)).loss.backward()
    loss.backward(retain_graph=True)
    loss.backward()
    model.eval().generate(inputs["input_ids"][:1], max_new_tokens=2)
    model(**batch(4)).loss.backward()
    optimizer.step()
    assert_follows(tmp_path, [dispatch.counts], biases(model))
    assert not biases(reference).any()


def test_a_loop_that_never_leaves_evaluation_mode_is_balanced(job, tmp_path):
    model, optimizer, dispatch = job(tiny_model().eval())
    train(model, optimizer, dispatch, range(2))
    assert_follows(tmp_path, dispatch.steps, biases(model))


def square_mask(mask, additive=False, opened=False):
    seen = (torch.ones(LENGTH, LENGTH).tril() * mask[:, None, None]).bool()
    seen = seen | ~seen.any(-1, keepdim=True) if opened else seen
    return torch.where(seen, 0.0, torch.finfo().min) if additive else seen


@pytest.mark.parametrize(
    "call",
    [
        lambda model, ids, mask: model(ids, mask),
        lambda model, ids, mask: model.model(ids, mask.bool(), return_dict=False),
        lambda model, ids, mask: model.forward(
            inputs_embeds=model.model.embed_tokens(ids), attention_mask=mask
        ),
        lambda model, ids, mask: model(ids, square_mask(mask)),
        lambda model, ids, mask: model(ids, square_mask(mask, additive=True)),
        lambda model, ids, mask: model(ids, square_mask(mask, opened=True)),
    ],
)
def test_pads_are_left_out_however_the_mask_is_given(job, tmp_path, call):
    model, optimizer, dispatch = job()
    inputs = batch(3)
    output = dispatch.counted(lambda: call(model, inputs["input_ids"], inputs["attention_mask"]), inputs)
    output[0].square().mean().backward()
    optimizer.step()
    assert_follows(tmp_path, [dispatch.counts], biases(model))


def test_packed_documents_and_a_cached_prefix(job, tmp_path):
    model, optimizer, dispatch = job()
    packed, (ids, mask, _) = batch(0, pads=False), batch(1).values()
    positions = torch.arange(LENGTH).remainder(5).expand(3, -1)
    dispatch.counted(lambda: model(packed["input_ids"], position_ids=positions), packed)[0].mean().backward()
    with torch.no_grad():
        cache = model(ids[:, :4], mask[:, :4], use_cache=True).cache
    rest = {"attention_mask": mask[:, 4:]}
    dispatch.counted(lambda: model(ids[:, 4:], mask, cache=cache), rest)[0].mean().backward()
    optimizer.step()
    assert_follows(tmp_path, [dispatch.counts], biases(model))


class Shortening(torch.nn.Sequential):
    def forward(self, hidden, attention_mask):
        return self[0](hidden[:, 1:])


@pytest.mark.parametrize(
    ("mask", "message"), [(torch.eye(2, 3), "cannot tell which are pads"), ("causal", "of type str")]
)
def test_a_mask_that_does_not_show_the_pads_is_refused(job, mask, message):
    with pytest.raises(UserError, match=message):
        job(Shortening(Gate()))[0](torch.ones(2, 3, 4), mask)


@pytest.mark.parametrize("items", [None, 1000])
def test_the_loss_is_the_mean_over_the_labels_of_the_step(job, tmp_path, items):
    model, optimizer, _ = job()
    losses = []
    for inputs in (batch(0), batch(4)):
        output = model(**inputs, num_items_in_batch=items)
        output.loss.backward()
        logits, labels = output.logits[:, :-1].flatten(0, 1).double(), inputs["labels"][:, 1:].flatten()
        losses += torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels >= 0].tolist()
    optimizer.step()
    assert load_run(tmp_path).lm_loss[0] == pytest.approx(np.mean(losses), rel=1e-6)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_moves_no_bias(job, tmp_path, fused):
    model, optimizer, dispatch = job(make_optimizer=functools.partial(adam, fused=fused))
    scaler = torch.amp.GradScaler("cpu")
    for step, factor in enumerate((1, torch.inf, 1)):
        inputs = batch(step)
        scaler.scale(factor * dispatch.counted(functools.partial(model, **inputs), inputs).loss).backward()
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        dispatch.end_step()
    run = load_run(tmp_path)
    assert run.skipped.tolist() == ([False, True, False] if fused else [False, False])
    np.testing.assert_array_equal(run.counts[~run.skipped], dispatch.steps[::2])
    np.testing.assert_allclose(biases(model), replay_id(np.array(dispatch.steps[::2]))[-1], atol=1e-7)


DROPS = {
    "optimizer": lambda model, optimizer: optimizer.zero_grad(),
    "model": lambda model, optimizer: model.zero_grad(),
    "in place": lambda model, optimizer: model.zero_grad(set_to_none=False),
    "by hand": lambda model, optimizer: [setattr(each, "grad", None) for each in model.parameters()],
}


@settings(max_examples=30)
@given(st.lists(st.sampled_from(["forward", "forward", "backward", "backward", "step", *DROPS]), max_size=14))
def test_any_order_of_events_counts_the_gradients_that_reach_the_step(tmp_path_factory, events):
    model, folder = torch.nn.Sequential(Gate()), tmp_path_factory.mktemp("run")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    attach(model, optimizer, "frozen", folder, loads_every=1)
    waiting, held, expected = [], 0, []
    for number, event in enumerate([*events, "step"]):
        if event == "forward":
            waiting.append((2**number, model(torch.ones(1, 2**number, 4))[1].mean()))
        elif event == "backward" and waiting:
            tokens, loss = waiting.pop(0)
            loss.backward()
            held += tokens
        elif event == "step":
            optimizer.step()
            model.zero_grad()
            expected, waiting, held = [*expected, held], [], 0
        elif event in DROPS:
            DROPS[event](model, optimizer)
            held = 0
    assert load_run(folder).assignments[:, 0].tolist() == expected


@pytest.mark.parametrize("kind", ["deepseek_v3", "ernie4_5_moe"])
@pytest.mark.parametrize("cast_first", [True, False])
def test_biases_stay_fp32_in_a_bf16_model(job, tmp_path, kind, cast_first):
    model, optimizer, dispatch = job(tiny_model(kind).to(torch.bfloat16 if cast_first else torch.float32))
    train(model, optimizer, dispatch, range(1))
    model.to(torch.bfloat16)
    optimizer.state.clear()
    train(model, optimizer, dispatch, range(1, 3))
    assert_follows(tmp_path, dispatch.steps, biases(model))
    assert model.lm_head.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("what", ["rule", "router", "backbone"])
def test_a_frozen_bias_stays_and_its_loads_are_recorded(job, tmp_path, what):
    model = tiny_model(tie_word_embeddings=False)
    for layer in model.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias += torch.linspace(0, 0.1, 8)
        layer.mlp.gate.requires_grad_(what == "rule")
    if what == "backbone":
        model.model.requires_grad_(False)
    before, (_, optimizer, dispatch) = biases(model), job(model, "frozen" if what == "rule" else "id")
    train(model, optimizer, dispatch, range(2))
    assert_follows(tmp_path, dispatch.steps, biases(model), lambda counts: [before] * 2)


def test_a_model_that_was_compiled_and_run_before(tmp_path):
    model = torch.nn.Sequential(Gate())
    compiled, optimizer = torch.compile(model, backend="aot_eager"), adam(model)
    hidden = torch.eye(4).repeat_interleave(torch.tensor([5, 1, 1, 1]), 0)[None]
    compiled(hidden)
    attach(compiled, optimizer, "id", tmp_path, loads_every=1)
    for _ in range(2):
        compiled(hidden)[1].sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_follows(tmp_path, [[[5, 1, 1, 1]]] * 2, biases(model))


class Stepping(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def test_a_closure_and_a_step_that_calls_its_base(job, tmp_path):
    adam(Gate())  # gives the base class its hooks
    model, optimizer, dispatch = job(make_optimizer=lambda model: Stepping(model.parameters()))
    optimizer.step(lambda: dispatch.backward(model, batch(0)))
    assert_follows(tmp_path, [dispatch.counts], biases(model))


def test_gradients_that_were_never_counted_are_an_error(tmp_path):
    model = tiny_model()
    model(**batch(0)).loss.backward()
    attach(model, optimizer := adam(model), "id", tmp_path)
    with pytest.raises(UserError, match="gradients from no forward pass"):
        optimizer.step()


def test_attach_imports_neither_megatron_nor_transformers_nor_wandb():
    code = "import sys; from megatron_patches import attach; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"megatron", "transformers", "wandb"} & set(modules)
