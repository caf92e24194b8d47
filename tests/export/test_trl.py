"""Fine-tune exports with TRL, packed and padded, until they answer and stop."""

import json
import random
import subprocess
import sys

import pytest
import torch

from megatron_patches.data.prepare import prepare
from tests.data.conftest import write_jsonl
from tests.export.support import SETTINGS, chat_tokenizer, exported, load
from tests.integrations.test_megatron import UV
from tests.training.nano import train

pytestmark = pytest.mark.trl

TRL = "trl==1.21.0"
ANSWERS = {"red": "a rose", "blue": "the open sea", "green": "grass", "white": "snow on a far hill"}
_chance = random.Random(0)
_WORDS = " ".join((*ANSWERS, *ANSWERS.values(), "user assistant now tell me what is so very")).split()
TEXTS = [" ".join(_chance.choices(_WORDS, k=200)) for _ in range(100)]
#: Each has other words before its colour. The last ones are held out.
QUESTIONS = list(
    dict.fromkeys(
        " ".join((*_chance.choices(_WORDS[-7:], k=_chance.randint(0, 5)), _chance.choice(list(ANSWERS))))
        for _ in range(400)
    )
)
HELD_OUT = 20


@pytest.fixture(scope="module")
def trl(tmp_path_factory):
    """What it depends on comes from this environment."""
    target = tmp_path_factory.mktemp("trl")
    install = [UV, "pip", "install", "-q", "--python", sys.executable, "--no-deps", "--target", target]
    subprocess.run([*install, TRL], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(target)
        yield __import__("trl")


@pytest.fixture(scope="module", params=["chat", "plain"])
def export(request, tmp_path_factory):
    """The paper's model with a chat tokenizer, or Qwen3-Next with the tokenizer that `prepare` trains."""
    folder, is_chat = tmp_path_factory.mktemp(request.param), request.param == "chat"
    tokenizer = str(chat_tokenizer(folder / "tokenizer", TEXTS)) if is_chat else None
    prepare([write_jsonl(folder / "corpus.jsonl", TEXTS)], folder / "data", tokenizer, workers=1)
    model = ("architecture=qwen3.8-next" if is_chat else "architecture=qwen3-next", "megatron.train_iters=2")
    train(folder / "run", *SETTINGS, *model, f"data={folder / 'data'}").ok()
    return exported(folder / "run", folder / "out")


def example(question, is_chat):
    answer = ANSWERS[question.split()[-1]]
    if not is_chat:
        return {"prompt": f"{question}:", "completion": f" {answer}"}
    return {
        "prompt": [{"role": "user", "content": question}],
        "completion": [{"role": "assistant", "content": answer}],
    }


def answered_and_stopped(folder):
    """Of the held-out questions, how many get their answer and then the end token."""
    from transformers import AutoTokenizer

    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    prompts = [
        example(question, bool(tokenizer.chat_template))["prompt"] for question in QUESTIONS[-HELD_OUT:]
    ]
    if tokenizer.chat_template:
        prompts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    replies = model.generate(**batch, max_new_tokens=24)[:, batch.input_ids.shape[1] :]
    wanted = (ANSWERS[question.split()[-1]] + tokenizer.eos_token for question in QUESTIONS[-HELD_OUT:])
    has_ended = (replies == tokenizer.eos_token_id).any(1).tolist()
    return replies.shape[1] < 24, sum(
        ended and text.lstrip().startswith(answer)
        for ended, text, answer in zip(has_ended, tokenizer.batch_decode(replies), wanted, strict=True)
    )


def trainer(trl, export, out, packing):
    from datasets import Dataset

    is_chat = (export / "chat_template.jinja").exists()
    data = Dataset.from_list([example(question, is_chat) for question in QUESTIONS[:-HELD_OUT]])
    settings = trl.SFTConfig(
        out,
        **{"packing": packing, "max_length": 256, "per_device_train_batch_size": 1 if packing else 12},
        **{"learning_rate": 5e-3, "max_steps": 120, "use_cpu": True, "bf16": False, "seed": 0},
        **{"trust_remote_code": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True},
        logging_steps=40,
    )
    return trl.SFTTrainer(str(export), settings, train_dataset=data)


@pytest.mark.parametrize("packing", [True, False], ids=["packed", "padded"])
def test_a_fine_tune_learns_to_answer_and_stop(trl, export, tmp_path, packing):
    before = answered_and_stopped(export)
    (tuning := trainer(trl, export, tmp_path, packing)).train()
    tuning.save_model(tmp_path / "tuned")
    after = answered_and_stopped(tmp_path / "tuned")
    print(f"\nAnswered and stopped, of {HELD_OUT}: {before[1]} before, {after[1]} after.")
    assert before == (False, 0) and after == (True, HELD_OUT)
    name = "model.layers.0.mlp.gate.expert_bias"
    assert torch.equal(load(tmp_path / "tuned").state_dict()[name], load(export).state_dict()[name])
    assert json.loads((tmp_path / "tuned/config.json").read_text())["id_balancing"]


@torch.no_grad()
def test_packed_and_padded_batches_have_one_loss(trl, export, tmp_path):
    losses = []
    for packing in (True, False):
        tuning = trainer(trl, export, tmp_path, packing)
        batch = tuning.data_collator(list(tuning.train_dataset))
        assert ("attention_mask" in batch) != packing
        losses.append(tuning.compute_loss(tuning.model, batch).item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
