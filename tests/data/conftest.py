import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from megatron_patches.data.prepare import prepare


@pytest.fixture(scope="session")
def texts():
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefghé", k=chance.randint(1, 6))) for _ in range(400)]
    plain = [" ".join(chance.choices(words, k=chance.randint(1, 120))) for _ in range(300)]
    return [*plain, "  two\n\n\tlines \r\n", "专家 🙂\u2028\x85\0", 'a "quote" \\ <|endoftext|> </s> ▁a▁▁ ']


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in texts))
    return path


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, texts):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", texts)


@pytest.fixture(scope="session")
def prepared(corpus):
    """A data set with a tokenizer that `prepare` trained."""
    prepare([corpus], corpus.with_name("it's prepared"), vocab_size=600, workers=1)
    return corpus.with_name("it's prepared")


@pytest.fixture(scope="session")
def hugging_face(tmp_path_factory, texts):
    """A byte-level tokenizer.json that, left to itself, would truncate, pad and add a start token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<s>", "<|endoftext|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    return folder


@pytest.fixture
def run(tmp_path, prepared):
    """Saves files under in/, and prepares that folder into out/."""

    def prepare_files(files, tokenizer=prepared, **options):
        for name, data in files.items():
            (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "in" / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        prepare([tmp_path / "in"], tmp_path / "out", tokenizer and str(tokenizer), workers=1, **options)
        return tmp_path / "out"

    return prepare_files


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("megatron_patches.data.prepare.CHUNK_BYTES", 4000)
