import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# No test may reach a server, or find the developer's wandb login.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
os.environ.pop("WANDB_API_KEY", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not os.environ.get("IDBAL_TEST_GPU"):
        pytest.skip("runs in scripts/gpu_check.py")
