"""Transformer Engine's real Python on CPU ranks: pass `te=True` to `Ranks`, `train` or `trained`."""

import os
import sys
from pathlib import Path

#: Where `make test-te` puts TE's wheel. It is on no other process's path.
FOLDER = Path(os.environ.get("IDBAL_TEST_TE") or Path(sys.prefix, "transformer-engine"))
