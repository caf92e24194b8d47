"""The choice of device: never the CPU when anything points to a GPU."""

import os
import warnings

import pytest
import torch

from megatron_patches import hardware
from megatron_patches.errors import UserError
from megatron_patches.hardware import Hardware, choose_hardware
from tests.support.training import train


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine whose driver reports `gpus` usable GPUs, with these variables and device files."""

    def set_up(gpus=0, files=(), **variables):
        def is_available():
            if files and not gpus:
                warnings.warn("The NVIDIA driver on your system is too old\nPlease update", stacklevel=1)
            return gpus > 0

        for name in files:
            (tmp_path / name).touch()
        monkeypatch.setattr(hardware, "DEVICE_FILES", tmp_path)
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "H100")

    return set_up


@pytest.mark.parametrize(
    ("facts", "request_", "evidence"),
    [
        ({}, ("cuda",), "device=cuda"),
        ({}, ("auto", "nccl"), "NCCL"),
        ({"CUDA_VISIBLE_DEVICES": "0"}, ("auto",), "CUDA_VISIBLE_DEVICES=0"),
        ({"SLURM_JOB_GPUS": "0,1", "CUDA_VISIBLE_DEVICES": ""}, ("auto",), "SLURM_JOB_GPUS=0,1"),
        ({"SLURM_GPUS_ON_NODE": "8"}, ("auto",), "SLURM_GPUS_ON_NODE=8"),
        ({"files": ["nvidia3"]}, ("auto",), "nvidia3 exists.*driver on your system is too old"),
    ],
)
def test_gpus_that_are_expected_but_unusable_stop_the_run(machine, facts, request_, evidence):
    machine(**facts)
    with pytest.raises(UserError, match=f"{evidence}.*device=cpu"):
        choose_hardware(*request_)


@pytest.mark.parametrize(
    ("facts", "device"),
    [
        ({}, "auto"),
        ({"files": ["nvidiactl"], "SLURM_GPUS_ON_NODE": "0"}, "auto"),
        ({"files": ["nvidia0"], "CUDA_VISIBLE_DEVICES": ""}, "auto"),
        ({"files": ["nvidia0"], "CUDA_VISIBLE_DEVICES": "-1"}, "auto"),
        ({"gpus": 8, "SLURM_JOB_GPUS": "0"}, "cpu"),
    ],
)
def test_the_cpu_when_asked_for_or_nothing_points_to_a_gpu(machine, facts, device):
    machine(**facts)
    defaults = choose_hardware(device).defaults()
    assert (defaults["distributed_backend"], defaults["bf16"]) == ("gloo", False)


@pytest.mark.parametrize("installed", [[], ["transformer_engine"], ["fused_weight_gradient_mlp_cuda", "fla"]])
def test_a_gpu_brings_nccl_bf16_and_the_libraries_that_are_installed(machine, monkeypatch, installed):
    machine(gpus=8, LOCAL_WORLD_SIZE="8")
    monkeypatch.setattr(hardware, "find_spec", lambda name: name if name in installed else None)
    chosen = choose_hardware("auto")
    assert chosen == Hardware("H100", "transformer_engine" in installed, *["fla" in installed] * 2)
    defaults = chosen.defaults()
    assert (defaults["distributed_backend"], defaults["bf16"]) == ("nccl", True)
    assert defaults["transformer_impl"] == ("transformer_engine" if chosen.transformer_engine else "local")


def test_more_ranks_than_gpus(machine):
    machine(gpus=1, LOCAL_WORLD_SIZE="2")
    with pytest.raises(UserError, match="2 ranks and 1 GPUs"):
        choose_hardware("auto")


def test_training_stops_before_it_writes_anything(tmp_path):
    train(tmp_path / "run", "device=cuda", env={"CUDA_VISIBLE_DEVICES": ""}).refused("GPUs are expected")
    assert not (tmp_path / "run").exists()
