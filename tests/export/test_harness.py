"""lm-evaluation-harness on an export, and the paper's task lists against the harness's own registry."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from tests.cluster.support import ROOT
from tests.export.support import load
from tests.export.test_tokenizer import tokenizer_of


def test_the_harness_scores_and_generates_as_the_model_does(seed, tmp_path):
    out, tasks = seed().out, ("python_lines", "python_lines_generate")
    command = ["run", "--model", "hf", "--model_args", f"pretrained={out},trust_remote_code=True"]
    command += ["--include_path", "tests/export/local_task", "--tasks", *tasks, "--device", "cpu"]
    command += ["--batch_size", "8", "--log_samples", "--output_path", tmp_path]
    env = os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-m", "lm_eval", *command], cwd=ROOT, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    choices, generated = (
        list(map(json.loads, next(tmp_path.glob(f"*/samples_{task}_2*")).read_text().splitlines()))
        for task in tasks
    )
    assert len(choices) == len(generated) == 16

    model, tokenizer = load(out).requires_grad_(False), tokenizer_of(out)
    for scored, written in zip(choices, generated, strict=True):
        start = tokenizer.encode(scored["doc"]["start"])
        for choice, (theirs, _) in zip(scored["doc"]["choices"], scored["filtered_resps"], strict=True):
            ids = torch.tensor(start + tokenizer.encode(scored["doc"]["start"] + choice)[len(start) :])
            each = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
            assert float(theirs) == pytest.approx(each[len(start) - 1 :].sum().item(), abs=1e-3)
        ours = model.generate(torch.tensor([start]), max_new_tokens=4, use_cache=False)[0, len(start) :]
        assert written["resps"][0][0] == tokenizer.decode(ours, skip_special_tokens=True).split("\n")[0]


@pytest.mark.matrix
def test_the_papers_tasks_exist_and_get_its_settings(seed, monkeypatch):
    """The harness resolves both groups down to each task's config. Building a task would need the Hub."""
    import evaluate
    from lm_eval.tasks import TaskManager, _factory

    configs = []

    def note(config):
        configs.append(config)
        return SimpleNamespace(task_name=config["task"])

    monkeypatch.setattr(_factory, "ConfigurableTask", note)
    monkeypatch.setattr(evaluate, "load", lambda name: SimpleNamespace(compute=lambda **_: None))
    manager = TaskManager(include_path=seed().out / "tasks")

    def resolved(group):
        configs.clear()
        manager._load_spec(group)
        assert len({config["task"] for config in configs}) == len(configs)
        assert all(config.get("unsafe_code", False) == (group == "paper_code") for config in configs)
        return Counter((c["dataset_path"], c["num_fewshot"], c["output_type"]) for c in configs)

    assert resolved("paper") == {
        ("cais/mmlu", 5, "multiple_choice"): 57,
        ("openai/MMMLU", 5, "multiple_choice"): 14 * 57,
        ("TIGER-Lab/MMLU-Pro", 5, "generate_until"): 14,
        ("EleutherAI/hendrycks_math", 4, "generate_until"): 7,
        ("openai/gsm8k", 4, "generate_until"): 1,
        ("SaylorTwift/bbh", 3, "generate_until"): 27,
    }
    assert resolved("paper_code") == {
        ("evalplus/humanevalplus", 0, "generate_until"): 1,
        ("evalplus/mbppplus", 0, "generate_until"): 1,
    }
    # When the harness gains one of these, add it to a group and to the docs.
    names = [name.lower().replace("-", "_") for name in manager.all_tasks]
    assert [name for name in names if re.match(r"super_?gpqa|multipl_?e(?!_choice)", name)] == []
