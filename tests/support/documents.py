"""Data sets in which every token tells its document, and a probe that notes what a run reads."""

import collections
import json

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

VOCABULARY = 6000
PLAIN = ("megatron.tokenizer_type=NullTokenizer", f"megatron.vocab_size={VOCABULARY}")


def stock_data_set(prefix, documents):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.int32)
    for document in documents:
        builder.add_document(np.array(document), [len(document)])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def numbered(prefix, count, first=0, length=32):
    """Document n is the token n, `length` times."""
    return stock_data_set(prefix, [[number] * length for number in range(first, first + count)])


def data(*items):
    return f"data={json.dumps(items, default=str)}"


class Batches:
    """Collects the sequences that the model trains on."""

    def __init__(self):
        self.result = []

    def on_train_start(self, context):
        def note(model, inputs):
            self.result += inputs[0].tolist() if model.training and inputs[0] is not None else []

        context.model[0].register_forward_pre_hook(note)


def assert_even(rows, documents):
    """After each row, no one-sequence document has come twice more than another."""
    seen = collections.Counter(dict.fromkeys(documents, 0))
    for row in rows:
        if row[0] in seen:
            seen[row[0]] += 1
            assert max(seen.values()) - min(seen.values()) <= 1, seen
