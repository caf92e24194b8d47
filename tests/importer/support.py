"""Small Hugging Face folders as transformers saves them, and their import."""

import json
import os
import re
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from megatron_patches.errors import UserError
from tests.export.support import chat_tokenizer, saved_weights
from tests.model.families import MODELS, transformers_model
from tests.support.ranks import on_ranks

#: Of which the tokenizer has 304. Megatron would pad it to 384.
VOCABULARY = 320
TEXTS = [
    " ".join(f"{word}{n * n % 89}" for n, word in enumerate(["ab", "cde", "f"] * size))
    for size in range(9, 49)
]


def save_model(folder, name, dtype=torch.float32, mtp=False, **changes):
    """In several files, with a chat tokenizer that adds a start token."""
    model = transformers_model(name, vocab_size=VOCABULARY, eos_token_id=302, bos_token_id=301, **changes)
    model.generation_config.update(eos_token_id=[302, 300], do_sample=True, temperature=0.6)
    model.save_pretrained(folder)
    chat_tokenizer(folder, TEXTS, start_token=True)
    weights = saved_weights(folder)
    weights |= _mtp_weights(weights, MODELS[name][0]) if mtp else {}
    write_weights(
        folder, {key: value if "e_score" in key else value.to(dtype) for key, value in weights.items()}
    )
    return folder


def _mtp_weights(weights, kind):
    """Under the names of the public checkpoints. transformers' models have no such module."""
    layer = {
        key.removeprefix("model.layers.2."): value.flip(0)
        for key, value in weights.items()
        if ".layers.2." in key
    }
    first, second, last, projection = *(torch.rand(48) + 0.5 for _ in range(3)), torch.randn(48, 96) / 10
    if kind == "qwen3_next":
        around = {
            "pre_fc_norm_embedding": first,
            "pre_fc_norm_hidden": second,
            "norm": last,
            "fc": projection,
        }
        return {f"mtp.{key}.weight": value for key, value in around.items()} | {
            f"mtp.layers.0.{key}": value for key, value in layer.items()
        }
    around = {"enorm": first, "hnorm": second, "shared_head.norm": last, "eh_proj": projection}
    around |= {
        "embed_tokens": weights["model.embed_tokens.weight"],
        "shared_head.head": weights["lm_head.weight"],
    }
    layer |= {f"{key}.weight": value.clone() for key, value in around.items()}
    return {f"model.layers.3.{key}": value for key, value in layer.items()}


def write_weights(folder, weights, files=3):
    """A tensor's neighbours are in other files."""
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    index = {key: f"model-{number % files}.safetensors" for number, key in enumerate(sorted(weights))}
    for file in set(index.values()):
        save_file({key: weights[key] for key in index if index[key] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def run_import(model, out, hub=None, **options):
    """In a process of its own, as it builds a Megatron model. `hub` is a server's address, and a cache."""
    return on_ranks(_import, str(model), Path(out), options, hub)


def imported(model, out, **options):
    run_import(model, out, **options).ok()
    return out


def _import(model, out, options, hub):
    import huggingface_hub

    from megatron_patches.importer import import_model

    if hub:  # the library read its environment when the fork server imported it
        where = {"endpoint": hub[0], "cache_dir": hub[1], "token": False}
        huggingface_hub.snapshot_download = partial(huggingface_hub.snapshot_download, **where)

    try:
        return import_model(model, out, **options)
    except UserError as error:
        print(f"Error: {error}", flush=True)
        os._exit(1)


def assert_same_tensors(folder, source, leaving_out="$^"):
    ours = saved_weights(folder)
    theirs = {
        name: value for name, value in saved_weights(source).items() if not re.search(leaving_out, name)
    }
    assert {name: (value.dtype, value.shape) for name, value in ours.items()} == {
        name: (value.dtype, value.shape) for name, value in theirs.items()
    }
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []
