"""The main job through the installed command, on each set of versions that we allow.

Two corpora are prepared; two expert-parallel ranks train on their blend, save, resume and export.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from megatron_patches import load_run
from megatron_patches.data.builtin import builtin_files
from tests.cluster.support import ROOT
from tests.support.ranks import free_port
from tests.support.training import EP, MICRO

UV = ROOT / ".tools/bin/uv"
#: The torch of the NVIDIA container that docker/Dockerfile starts from.
CONTAINER_TORCH = "torch==2.14.*"
#: What `uv pip install` gets beside the wheel. transformers would raise the oldest versions.
INSTALLS = {
    "newest": ["id-balancing[hf]"],
    "oldest": [
        "--resolution=lowest-direct",
        "--requirement",
        ROOT / "pyproject.toml",
        "megatron-core==0.21.0",
    ],
    "container": ["id-balancing[hf]", CONTAINER_TORCH],
    "python3.13": ["id-balancing[hf]"],
}
GENERATE = """
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
inputs = AutoTokenizer.from_pretrained("exported", trust_remote_code=True)("import os", return_tensors="pt")
print(inputs.input_ids[0].tolist(), model.generate(**inputs, min_new_tokens=2, max_new_tokens=2).shape[1])
"""
TAMPERED = """
import io, os, pickle, torch
from megatron_patches.hooks import BalancerCallback
BalancerCallback()
assert pickle.loads(pickle.dumps(torch.arange(3).bfloat16())).tolist() == [0, 1, 2]
torch.save(os.getpid, file := io.BytesIO())
try:
    torch.storage._load_from_bytes(file.getvalue())
except pickle.UnpicklingError:
    print("refused")
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(
    params=[
        "pinned",
        pytest.param("newest", marks=pytest.mark.newest),
        *(pytest.param(name, marks=pytest.mark.versions) for name in list(INSTALLS)[1:]),
    ]
)
def python(request, tmp_path, monkeypatch):
    """This environment's interpreter, or that of a new one with our wheel and no pins."""
    if request.param == "pinned":
        yield Path(sys.executable)
        return
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source, venv = tmp_path / "source", tmp_path / "venv"
    source.mkdir()
    run("cp", "-a", "pyproject.toml", "README.md", "configs", "megatron_patches", source, cwd=ROOT)
    run(UV, "build", "--wheel", "--python", sys.executable, cwd=source)
    run(
        UV,
        "venv",
        "--python",
        "3.13" if request.param == "python3.13" else sys.executable,
        venv,
        cwd=tmp_path,
    )
    (wheel,) = source.glob("dist/*.whl")
    run(UV, "pip", "install", "--python", venv, wheel, *INSTALLS[request.param], cwd=tmp_path)
    print(run(UV, "pip", "freeze", "--python", venv, cwd=tmp_path))
    yield venv / "bin/python"
    shutil.rmtree(venv)


def write_corpora(folder):
    """A tokenizer.json, and two folders of shards with a README each. Returns their documents."""
    texts = [text for path in builtin_files()[:12] for text in path.read_text().split("\n\n") if text.strip()]
    tokenizer = tokenizers.implementations.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 512, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    corpora = {"parquet": texts[:200], "zstd": texts[200:400]}
    for name, documents in corpora.items():
        (folder / name).mkdir()
        (folder / name / "README.md").write_text("# About this corpus\n")
        for shard, part in enumerate((documents[:100], documents[100:])):
            if name == "parquet":
                pq.write_table(pa.table({"text": part}), folder / name / f"{shard}.parquet")
            else:
                with pa.output_stream(folder / name / f"{shard}.jsonl.zst") as file:
                    file.write("".join(json.dumps({"text": text}) + "\n" for text in part).encode())
    return tokenizer, corpora


def test_prepare_train_save_resume_and_export(python, tmp_path, request):
    idbal, (tokenizer, corpora) = python.with_name("idbal"), write_corpora(tmp_path)
    for name, documents in corpora.items():
        run(idbal, "prepare", name, "--out", f"data/{name}", "--tokenizer", "tokenizer.json", cwd=tmp_path)
        expected = [token for text in documents for token in (*tokenizer.encode(text).ids, 0)]
        assert np.fromfile(tmp_path / "data" / name / "tokens.bin", np.uint16).tolist() == expected

    def train(*flags):
        torchrun = (python.with_name("torchrun"), "--nproc-per-node=2", f"--master-port={free_port()}")
        settings = ("data=[data/parquet, data/zstd]", "run.dir=run", "device=cpu", "wandb.project=test", EP)
        return run(*torchrun, "-m", "megatron_patches", "train", MICRO, *settings, *flags, cwd=tmp_path)

    assert "Saved and stopped at step 2" in train("megatron.exit_interval=2")
    assert "resuming after step 2" in train()
    assert load_run(tmp_path / "run").counts.sum(-1).tolist() == [[256 * 3] * 5] * 4
    run(idbal, "export", "run", "--out", "exported", cwd=tmp_path)
    versions = request.node.callspec.id
    ids = tokenizer.encode("import os").ids
    loader = sys.executable if versions == "oldest" else python
    assert run(loader, "-c", GENERATE, cwd=tmp_path).strip() == f"{ids} {len(ids) + 2}"
    if versions != "pinned":  # the other tests cover these
        run(idbal, "compare", "run", "--plot", "maxvio.png", cwd=tmp_path)
        run(idbal, "prepare", "parquet", "--out", "data/own-tokenizer", "--vocab-size", "512", cwd=tmp_path)
        assert run(python, "-c", TAMPERED, cwd=tmp_path).splitlines()[-1] == "refused"
