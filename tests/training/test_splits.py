"""Data that leave nothing for validation neither hang nor crash a run."""

import numpy as np

from megatron_patches.data.indexed import IndexedWriter
from megatron_patches.data.manifest import PREFIX
from tests.training import nano


def test_one_document_is_refused_until_it_is_all_for_training(tmp_path):
    writer = IndexedWriter(tmp_path / PREFIX, 128)
    writer.add(np.arange(4000) % 127, np.array([4000]))
    writer.finish()
    data = (f"data={tmp_path / PREFIX}", "megatron.tokenizer_type=NullTokenizer", "megatron.vocab_size=128")
    run, whole = tmp_path / "run", "megatron.split=100,0,0"
    nano.train(run, *data).refused("leaves no document for validation")
    nano.train(run, *data, whole).refused("needs validation data")
    assert nano.trained(run, *data, whole, "megatron.eval_iters=null").steps.tolist() == [1, 2, 3, 4]
