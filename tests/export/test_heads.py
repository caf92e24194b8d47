"""What fine-tuning asks of an export's own classes: packed samples, and the other heads."""

import pickle

import pytest
import torch

from tests.export.support import TOKENS, gates, load

#: The samples of two rows; their lengths fall into several batches of linear attention.
LENGTHS = ((1, 40, 3, 1, 30), (66, 2, 7))
POSITIONS = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in LENGTHS])
ENDS = torch.tensor([0, *LENGTHS[0], *LENGTHS[1], 0]).cumsum(0).int()
PACKINGS = {
    "positions": {"position_ids": POSITIONS},
    "positions, no cache": {"position_ids": POSITIONS, "use_cache": False},
    "positions and a mask": {"position_ids": POSITIONS, "attention_mask": torch.ones_like(TOKENS)},
    "ends": {"cu_seq_lens_q": ENDS},
}


def one_by_one(model, tokens=TOKENS):
    rows = (row.split(lengths) for row, lengths in zip(tokens, LENGTHS, strict=True))
    return torch.stack([torch.cat([model(sample[None]).logits[0] for sample in row]) for row in rows])


def assert_keeps_samples_apart(model, tokens=TOKENS):
    with torch.no_grad():
        expected = one_by_one(model, tokens)
        assert (model(tokens).logits - expected).abs().max() > 0.01
        for name, arguments in PACKINGS.items():
            torch.testing.assert_close(
                model(tokens, **arguments).logits, expected, atol=1e-4, rtol=0, msg=name
            )
        real = torch.ones_like(tokens, dtype=torch.bool)
        real[0, 0] = real[1, -7:] = False
        padded = model(tokens, attention_mask=real.long(), position_ids=POSITIONS).logits
        torch.testing.assert_close(padded[real], expected[real], atol=1e-4, rtol=0)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_samples_do_not_see_each_other(each_seed, attention):
    assert_keeps_samples_apart(load(each_seed.out, attn_implementation=attention))


def test_packed_samples_have_their_own_gradients_also_when_recomputed(each_seed):
    model = load(each_seed.out).train()
    expected = torch.autograd.grad(one_by_one(model).square().mean(), list(model.parameters()))
    model.activation_checkpointing_enable()
    model(TOKENS, position_ids=POSITIONS).logits.square().mean().backward()
    torch.testing.assert_close(
        [weight.grad for weight in model.parameters()], list(expected), atol=1e-5, rtol=1e-3
    )


def test_packed_samples_are_refused_with_a_cache(seed):
    from transformers import DynamicCache

    model = load(seed().out)
    with pytest.raises(ValueError, match="a cache cannot hold"):
        model(TOKENS, position_ids=POSITIONS, cache=DynamicCache(config=model.config))


@torch.no_grad()
def assert_has_other_heads(out, scratch, tokens=TOKENS):
    from transformers import AutoModel, AutoModelForSequenceClassification

    language_model, options = load(out), {"trust_remote_code": True, "output_loading_info": True}
    backbone, report = AutoModel.from_pretrained(out, **options)
    hidden = backbone(tokens).last_hidden_state
    assert not report["missing_keys"]
    assert torch.equal(language_model.lm_head(hidden), language_model(tokens).logits)

    classifier, report = AutoModelForSequenceClassification.from_pretrained(out, num_labels=3, **options)
    assert set(report["missing_keys"]) == {"score.weight"}
    torch.testing.assert_close(classifier(tokens).logits, classifier.score(hidden[:, -1]))
    classifier.save_pretrained(scratch)
    again, _ = AutoModelForSequenceClassification.from_pretrained(scratch, dtype=torch.bfloat16, **options)
    assert torch.equal(again.score.weight, classifier.score.weight.bfloat16())
    return again


def test_the_backbone_and_a_classifier_load(each_seed, tmp_path):
    classifier = assert_has_other_heads(each_seed.out, tmp_path)
    assert torch.equal(gates(classifier)[0].expert_bias, gates(load(each_seed.out))[0].expert_bias)
    assert pickle.loads(pickle.dumps(type(classifier))) is type(classifier)
