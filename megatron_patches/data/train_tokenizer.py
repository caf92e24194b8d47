"""Train the default tokenizer on a sample of the corpus."""

import io
from collections.abc import Iterable, Iterator

from megatron_patches.data.blocks import BadRecord, Text
from megatron_patches.data.readers import Reader
from megatron_patches.data.sources import Source
from megatron_patches.data.tokenizer import Tokenizer, from_sentencepiece
from megatron_patches.errors import UserError

MIN_TRAINED_VOCABULARY = 512
#: Characters that a new tokenizer is trained on, for each token of its vocabulary.
SAMPLE_CHARS_A_TOKEN = 512
#: The sample is made of evenly spaced stretches from this much of the corpus's start.
SCANNED_CHARS, STRETCH_CHARS = 1 << 28, 1 << 12


def sample_text(sources: list[Source], reader: Reader, vocab_size: int) -> str:
    """Sample text to train on. It depends on the documents and their order, not on their files."""
    most = max(2, SAMPLE_CHARS_A_TOKEN * vocab_size // STRETCH_CHARS)
    kept: list[str] = []
    stride = 1
    for index, stretch in zip(
        range(SCANNED_CHARS // STRETCH_CHARS), _stretches(sources, reader), strict=False
    ):
        if index % stride == 0:
            kept.append(stretch)
            if len(kept) > most:
                kept, stride = kept[::2], 2 * stride
    return "".join(kept)


def _stretches(sources: list[Source], reader: Reader) -> Iterator[str]:
    """The documents, each with a line end, in stretches of equal length."""
    pending = ""
    for source in sources:
        for block in reader.blocks(source):
            bad: list[BadRecord] = []
            texts = block.texts(bad)
            if bad and not reader.skip_bad_records:
                raise bad[0].error()
            if isinstance(block, Text) and not block.is_last:
                pending += block.data
            else:
                pending += "".join(f"{text}\n" for text in texts if text and not text.isspace())
            whole = len(pending) - len(pending) % STRETCH_CHARS
            yield from (pending[start : start + STRETCH_CHARS] for start in range(0, whole, STRETCH_CHARS))
            pending = pending[whole:]
    yield pending


def require_trainable(vocab_size: int) -> None:
    if vocab_size < MIN_TRAINED_VOCABULARY:
        raise UserError(f"--vocab-size must be at least {MIN_TRAINED_VOCABULARY}, to hold every byte.")


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """A BPE model that can encode any text and keeps its white space."""
    import sentencepiece

    lines = (line for text in texts for line in text.split("\n") if line)
    sentences = [line[start : start + 1000] for line in lines for start in range(0, len(line), 1000)]
    if not any(sentence.strip() for sentence in sentences):
        raise UserError("The input holds no text to train a tokenizer on.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            bos_id=-1,
            eos_id=1,
            num_threads=1,  # the model records it, and must be the same on every machine
            minloglevel=2,
        )
    except RuntimeError as error:
        raise UserError(
            f"Cannot train a tokenizer of {vocab_size} tokens: {str(error).rpartition('] ')[2]}"
        ) from None
    return from_sentencepiece(model.getvalue())
