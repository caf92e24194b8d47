"""What release 0.3.0 stored opens and resumes."""

import json
import tarfile
from pathlib import Path

import numpy as np

from megatron_patches import load_run
from tests.released.make_0_3_0 import train_in
from tests.support.ranks import on_ranks


def test_a_run_in_its_default_folder_is_found_and_goes_on_as_that_release_would_have(tmp_path):
    with tarfile.open(Path(__file__).with_name("0.3.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    assert "resuming after step 3" in on_ranks(train_in, tmp_path, ranks=2).ok().output
    (run,) = (tmp_path / "runs").iterdir()
    np.testing.assert_allclose(
        load_run(run).lm_loss, json.loads((tmp_path / "losses.json").read_text()), rtol=1e-4
    )
