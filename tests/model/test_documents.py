"""Documents outside training: Megatron's own THD input, `inspect`, and what `plan` and `train` refuse."""

import itertools

import numpy as np
import pytest
import torch

from megatron_patches.config import load_config
from tests.plan.planning import plan
from tests.support.corpus import EOD, MASKING, PAD, PADS, STOCK, write_corpus
from tests.support.ranks import on_ranks
from tests.test_inspection import _inspect, columns
from tests.training.nano import NANO, train

LENGTHS = [5, 1, 40, 2, 16]


def _packed_and_alone():
    from megatron_patches.hardware import Hardware
    from megatron_patches.train.adapt import adapt_megatron
    from megatron_patches.train.whole_model import build_model

    adapt_megatron(Hardware())
    from megatron.core.packed_seq_params import PackedSeqParams

    model = build_model(load_config(NANO, ["megatron.padded_vocab_size=128", "data=null"]), Hardware())
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    tokens = torch.randint(128, (1, sum(LENGTHS)))
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]
    bounds = torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32)
    packed = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=max(LENGTHS), max_seqlen_kv=max(LENGTHS))
    with torch.no_grad():
        alone = map(model, tokens.split(LENGTHS, 1), positions.split(LENGTHS, 1), itertools.repeat(None))
        return model(tokens, positions, None, packed_seq_params=packed), torch.cat(list(alone), 1)


def test_our_layers_honour_megatrons_own_packed_sequences():
    torch.testing.assert_close(*on_ranks(_packed_and_alone).ok().results[0], atol=1e-4, rtol=0)


def test_inspect_keeps_documents_apart_and_leaves_out_pads(tmp_path):
    documents = [[*row, EOD] for row in np.random.default_rng(0).integers(1, PAD, (64, 7))]
    data = write_corpus(tmp_path / "packed", documents)
    write_corpus(tmp_path / "padded", [[*document, *[PAD] * 24] for document in documents])
    train(tmp_path / "run", *data, MASKING, PADS, "megatron.train_iters=1", "megatron.eval_iters=0").ok()
    packed, padded = (
        on_ranks(_inspect, tmp_path / "run", str(tmp_path / name), 10**6, tmp_path / "plot.png").ok()
        for name in ("packed", "padded")
    )
    assert packed.results[0].tokens == padded.results[0].tokens == 64 * 8
    np.testing.assert_allclose(columns(packed), columns(padded), atol=1e-6)


FUSED_SOFTMAX = ("megatron.transformer_impl=local", "megatron.masked_softmax_fusion=true")
REFUSED = [
    ((MASKING, "megatron.deterministic_mode=true"), "deterministic_mode"),
    ((MASKING, "megatron.mtp_num_layers=2", "megatron.mtp_hsm=true"), "mtp_hsm"),
    ((MASKING, "megatron.attention_cp_layout=contiguous"), "attention_cp_layout=contiguous"),
    ((MASKING, "megatron.gdn_kernel_backend=transformer_engine"), "gdn_kernel_backend"),
    ((MASKING, "megatron.apply_rope_fusion=true"), "apply_rope_fusion"),
    (("megatron.reset_attention_mask=true", *STOCK, *FUSED_SOFTMAX), "softmax_fusion"),
    (("megatron.reset_position_ids=true", "megatron.position_embedding_type=none"), "embedding_type=none"),
    ((f"megatron.null_tokenizer_pad_id={EOD}",), "also the token that ends documents"),
]


@pytest.mark.parametrize(
    ("flags", "words"), [REFUSED[0], *(pytest.param(*case, marks=pytest.mark.matrix) for case in REFUSED[1:])]
)
def test_what_would_leak_or_be_ignored_is_refused_by_name(tmp_path, flags, words):
    data = write_corpus(tmp_path / "tokens", [[1, 2, EOD]] * 400)
    train(tmp_path / "run", *data, *flags).refused(flags[0].partition("=")[0], words)
    assert not (tmp_path / "run").exists() and words in plan(NANO, *data, *flags, gpus=1)


@pytest.mark.matrix
def test_megatrons_own_linear_attention_is_refused_with_masking(tmp_path):
    """Only `plan` gets that far: without Transformer Engine, `train` refuses the model itself."""
    data = write_corpus(tmp_path / "tokens", [[1, 2, EOD]] * 400)
    refusal = plan(NANO, *data, MASKING, "architecture=megatron", gpus=1)
    assert MASKING.partition("=")[0] in refusal and "experimental_attention_variant" in refusal
