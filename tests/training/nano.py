"""The smallest model that has every part, for tests that start many jobs."""

from functools import partial
from pathlib import Path

from tests.support import training

NANO = str(Path(__file__).with_name("nano.yaml"))
start, train, trained = (partial(f, config=NANO) for f in (training.start, training.train, training.trained))
