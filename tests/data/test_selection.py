"""What `data:` may name, and training on it."""

import json
import shutil

import numpy as np
import pytest

from megatron_patches.data import fingerprint
from megatron_patches.data.checks import fingerprints, require_fit
from megatron_patches.data.prepare import prepare
from megatron_patches.data.selection import select_data
from megatron_patches.errors import UserError
from tests.support.documents import Batches, stock_data_set
from tests.support.training import train

NULL_TOKENIZER = ("megatron.tokenizer_type=NullTokenizer", "megatron.vocab_size=600")


def select(*items):
    return select_data(list(map(str, items)), print)


def test_a_blend_of_a_prepared_folder_and_a_stock_data_set_trains_by_its_weights(tmp_path, prepared):
    stock = stock_data_set(tmp_path / "v1.0_text_document", [[599] * 50] * 200)
    blend = json.dumps([3, str(prepared), 1, stock])
    (rows,) = train(tmp_path / "run", f"data={blend}", "megatron.train_iters=2", probe=Batches()).ok().results
    ours = np.fromfile(prepared / "tokens.bin", np.uint16).tobytes()
    from_stock = [row for row in rows if row == [599] * 32]
    assert (len(rows), len(from_stock)) == (16, 4)
    for row in (row for row in rows if row not in from_stock):
        for piece in np.split(np.array(row, np.uint16), np.flatnonzero(np.array(row) == 1) + 1):
            assert piece.tobytes() in ours

    again = prepare([prepared.with_name("corpus.jsonl")], tmp_path / "more", str(tmp_path / "run"), workers=1)
    assert again == json.loads((prepared / "manifest.json").read_text())  # the run passes its tokenizer on


def test_a_stock_data_set_needs_a_tokenizer_that_fits(tmp_path):
    stock = stock_data_set(tmp_path / "stock", [[5] * 50] * 200 + [[600]])
    train(tmp_path / "a", f"data={stock}").refused("megatron.tokenizer_type")
    train(tmp_path / "b", f"megatron.data_path={stock}", *NULL_TOKENIZER).refused("does not fit", "id 600")


def test_every_name_of_a_data_set_and_a_moved_folder_select_the_same(tmp_path, prepared):
    stock = stock_data_set(tmp_path / "a.b", [[1, 2, 3]])
    assert select(stock) == select(f"{stock}.bin") == select(f"{stock}.idx")
    assert select(stock, prepared).data_path == [stock, str(prepared / "tokens")]
    assert select(shutil.copytree(prepared, tmp_path / "moved")).fingerprint == select(prepared).fingerprint


def test_a_foreign_token_in_the_middle_is_found(tmp_path):
    selection = select(stock_data_set(tmp_path / "stock", [[1] * 200_000, [9] * 20_000, [1] * 200_000]))
    require_fit(selection.prefixes, 10)
    with pytest.raises(UserError, match=r"it has 9 tokens, and .* uses id 9"):
        require_fit(selection.prefixes, 9)


def test_what_is_no_data_set_is_refused(tmp_path, corpus, prepared, hugging_face):
    prepare([corpus], tmp_path / "other", str(hugging_face), workers=1)
    stock_data_set(tmp_path / "stock", [[1]])
    for items, message in [
        ([corpus], "is not a prepared data set. Run: idbal prepare"),
        ([tmp_path / "missing"], "does not exist"),
        ([tmp_path], "as in data=.*stock"),
        ([prepared, tmp_path / "other"], "have different tokenizers"),
        ([0.5, prepared, 0.5, tmp_path / "other/tokens"], "have different tokenizers"),
        ([prepared / "tokens.bin", tmp_path / "other/tokens"], "have different tokenizers"),
        *(([weight, prepared], "positive weight") for weight in (0, -1, "nan", "inf")),
        ([prepared, 0.5], "positive weight before each"),
        ([0.5, prepared, 0.5], "positive weight before each"),
    ]:
        with pytest.raises(UserError, match=message):
            select(*items)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("tokens.bin", lambda data: data[:-1], "tokens.bin is missing or cut short"),
        ("tokens.idx", lambda data: data[:-1], "tokens.idx is cut short"),
        ("tokens.idx", lambda data: b"", "is not the index"),
        ("manifest.json", lambda data: data[:-1], "is damaged"),
        ("manifest.json", lambda data: b'{"format": 1}', "is damaged"),
        ("manifest.json", lambda data: b'{"format": 2}', "has format 2"),
    ],
)
def test_a_damaged_copy_is_refused(tmp_path, prepared, name, damage, message):
    copy = shutil.copytree(prepared, tmp_path / "copy")
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        select(copy)


def test_megatrons_own_flags_cannot_mix_tokenizers(tmp_path, corpus, prepared, hugging_face):
    prepare([corpus], tmp_path / "other", str(hugging_face), workers=1)
    parts = (
        f"megatron.train_data_path={prepared}/tokens",
        f"megatron.valid_data_path={tmp_path}/other/tokens",
    )
    train(tmp_path / "run", *parts, "megatron.split=null", *NULL_TOKENIZER).refused("different tokenizers")


def test_a_prepared_folder_with_other_tokens_of_equal_size_is_refused(tmp_path, prepared):
    copy = shutil.copytree(prepared, tmp_path / "copy")
    assert fingerprints([f"{copy}/tokens"])
    (copy / "tokens.bin").write_bytes((copy / "tokens.bin").read_bytes()[::-1])
    with pytest.raises(UserError, match="holds other tokens"):
        fingerprints([f"{copy}/tokens"])


@pytest.mark.parametrize(
    ("size", "read"),
    [(30, range(30)), (32, range(32)), (56, [*range(8), *range(16, 24), *range(32, 40), *range(48, 56)])],
)
def test_a_fingerprint_reads_a_small_file_whole_and_a_large_one_from_end_to_end(
    tmp_path, monkeypatch, size, read
):
    monkeypatch.setattr(fingerprint, "BLOCKS", 4)
    monkeypatch.setattr(fingerprint, "BLOCK_BYTES", 8)
    (tmp_path / "a.idx").touch()

    def with_byte_at(place):
        (tmp_path / "a.bin").write_bytes(bytes(index == place for index in range(size)))
        return fingerprint.fingerprint(tmp_path / "a")

    assert [place for place in range(size) if with_byte_at(place) != with_byte_at(None)] == list(read)
