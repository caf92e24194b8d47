"""Small tokenizers with the settings of the well-known ones."""

import io
import json

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

END = "<|endoftext|>"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
#: Text from which merges arise across each kind of boundary that a pre-tokenizer may draw.
MIXED = (
    "It's 'LL we'Re 12345 1,2 ½² x²  \n\n\t\r\n a.b ... <think> é e\u0301 "
    "专家\uff0c专家。\u017f'\u017f aaaa abab 🙂 \u00a0\u3000 "
)
BYTE_LEVEL = ("gpt2", "prefix space", "qwen", "llama3", "smollm", "neox")


def byte_level(kind, texts):
    """Trained without its pre-tokenizer too, so that a wrong boundary gives other ids."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
    tokenizer.pre_tokenizer = plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set("Ąñ" if kind == "smollm" else ""))
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=[END, "<|im_end|>"], initial_alphabet=alphabet, show_progress=False
    )
    pairs = [MIXED[start : start + length] for start in range(len(MIXED)) for length in (2, 3)]
    tokenizer.train_from_iterator([*pairs * 50, *" ".join(texts[:20]).split()], trainer)
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefix space")
    if kind in ("qwen", "llama3"):
        pattern = Regex(_WORDS % (r"\p{N}" if kind == "qwen" else r"\p{N}{1,3}"))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(pattern, "isolated"), plain])
    elif kind == "smollm":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), gpt2])
    else:
        tokenizer.pre_tokenizer = gpt2
    if kind in ("qwen", "neox"):
        tokenizer.normalizer = normalizers.NFC()
        added = ["<think>", "</think>"] if kind == "qwen" else ["    ", "   "]
        tokenizer.add_tokens([AddedToken(token, normalized=kind == "neox") for token in added])
    return tokenizer


def unigram(texts):
    """As T5's: the end token is one of the model's own, and each text gets a space before it."""
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.UnigramTrainer(
        vocab_size=200, special_tokens=["<unk>", "</s>"], unk_token="<unk>", show_progress=False
    )
    tokenizer.train_from_iterator([*texts, "< / s >"], trainer)
    return tokenizer


def llama2(texts):
    """No pre-tokenizer: a whole document is one word, with a space before it."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([*texts[:50], *[MIXED] * 20], trainer)
    return tokenizer


def changed(tokenizer, change):
    spec = json.loads(tokenizer.to_str())
    change(spec)
    return Tokenizer.from_str(json.dumps(spec))


def sentencepiece_model(folder, texts, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=100, minloglevel=2, **options
    )
    (folder / "given.model").write_bytes(model.getvalue())
    return folder / "given.model"
