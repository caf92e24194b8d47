"""Small Megatron data sets whose documents and pads a test can tell from the tokens alone."""

import struct

import numpy as np

#: Megatron turns pads into token 0, which the text never uses.
PAD, EOD, VOCABULARY = 62, 63, 64
MASKING, PADS = "megatron.dataloader_inter_document_masking=true", f"megatron.null_tokenizer_pad_id={PAD}"
#: Turns a Qwen preset into a model of Megatron's own layers.
STOCK = (
    *("architecture=megatron", "megatron.experimental_attention_variant=null"),
    *("megatron.linear_attention_freq=null", "megatron.layernorm_zero_centered_gamma=false"),
)


def write_corpus(prefix, documents):
    """Returns the settings that train on these lists of tokens."""
    lengths = np.array([len(document) for document in documents])
    np.concatenate(documents).astype("<u2").tofile(f"{prefix}.bin")
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(lengths), len(lengths) + 1))
        index.write(lengths.astype("<i4").tobytes())
        index.write((2 * (lengths.cumsum() - lengths)).astype("<i8").tobytes())
        index.write(np.arange(len(lengths) + 1, dtype="<i8").tobytes())
    tokenizer = "megatron.tokenizer_type=NullTokenizer", f"megatron.vocab_size={VOCABULARY}"
    return f"data={prefix}", *tokenizer, "megatron.padded_vocab_size=128", "megatron.split=80,20,0"


def random_documents(count=400, pads=0):
    """From one token to more than a sequence long, with up to `pads` pads before the last token."""
    chance = np.random.default_rng(0)
    return [
        [*chance.integers(1, PAD, chance.choice([0, 1, 2, 5, 11, 18, 45])), *[PAD] * padding, EOD]
        for padding in chance.integers(0, pads + 1, count)
    ]
