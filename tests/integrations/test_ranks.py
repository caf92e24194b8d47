"""DDP and FSDP2 on two gloo ranks."""

import contextlib

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from megatron_patches import attach
from megatron_patches.errors import UserError
from tests.integrations.loops import Dispatch, adam, assert_follows, batch, biases, train
from tests.integrations.test_resume import Distributed
from tests.integrations.test_trainer import trainer
from tests.integrations.tiny_models import tiny_model
from tests.support.ranks import on_ranks


def shard(model, **settings):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy, **settings)
    return model


@contextlib.contextmanager
def unsynced(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def stop_and_resume(way, folder):
    """Each step has a batch that is thrown away, one without a sync of the gradients, and one with."""
    counts, rank = [], dist.get_rank()
    for job, steps in enumerate((range(2), range(2, 4))):
        inner = tiny_model(seed=job)
        inner.activation_checkpointing_enable({"use_reentrant": way == "fsdp"})
        model = shard(inner) if way == "fsdp" else DistributedDataParallel(inner)
        optimizer, dispatch = adam(model), Dispatch(inner)
        attach(model, optimizer, "id", folder / way, loads_every=1, signals_every=2)
        if job:
            Distributed().load(model, optimizer, folder / f"{way}-saved")
        for step in steps:
            model(**batch(999)).loss.backward()
            model.zero_grad()
            with unsynced(model):
                dispatch.backward(model, batch(50 + step + rank))
            train(model, optimizer, dispatch, [step], 1, rank)
        if not job:
            Distributed().save(model, optimizer, folder / f"{way}-saved")
        counts += dispatch.steps
    return counts, biases(inner), optimizer.state_dict()["param_groups"][0]["id_balancing"]


def refusal(function):
    with pytest.raises(UserError) as raised:
        function()
    return str(raised.value)


def everything(folder):
    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {way: stop_and_resume(way, folder) for way in ("ddp", "fsdp")}

    def attached(model, rule="id", name="refused"):
        attach(model, optimizer := adam(model), rule, folder / name, loads_every=1)
        return model, optimizer, Dispatch(model)

    results["folder"] = refusal(lambda: attached(tiny_model(), "sign", "ddp"))
    results["overwrite"] = refusal(lambda: train(*attached(tiny_model(), "id", "ddp"), [0]))
    results["model"] = refusal(lambda: attached(tiny_model(), "adaptive" if rank else "id"))
    results["rules"] = refusal(lambda: attached(tiny_model(), "sign" if rank else "id"))
    results["sharded"] = refusal(lambda: attached(shard(tiny_model("ernie4_5_moe"))))
    model = tiny_model("ernie4_5_moe")
    ignored = {each for name, each in model.named_parameters() if name.endswith("e_score_correction_bias")}
    job = attached(shard(model, ignored_params=ignored), name="ignored")
    train(*job, range(2), rank=rank)
    results["ignored"] = job[2].steps, biases(model), None
    model, mesh = tiny_model(), init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    parallelize_module(model, mesh, {"lm_head": ColwiseParallel()})
    results["tp"] = refusal(lambda: attached(model))
    (job := trainer(folder / "trainer", save_strategy="no")).train()
    assert isinstance(job.model_wrapped, DistributedDataParallel)
    results["trainer/balancing"] = job.dispatch.steps, biases(job.model), None
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, on_ranks(everything, folder, ranks=2).ok().results


@pytest.mark.parametrize("way", ["ddp", "fsdp", "ignored", "trainer/balancing"])
def test_all_ranks_follow_the_sum_of_their_counts(ranks, way):
    folder, results = ranks
    counts, bias, state = zip(*(result[way] for result in results), strict=True)
    for each in bias:
        assert_follows(folder / way, np.sum(counts, axis=0), each)
    assert state[0] == state[1]


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("folder", "holds a run with other settings"),
        ("overwrite", "would overwrite it from step 1"),
        ("model", "which attach cannot collect"),
        ("rules", "different balancers"),
        ("tp", "in Megatron only"),
        ("sharded", "ignored_params"),
    ],
)
def test_a_refusal_reaches_every_rank(ranks, what, message):
    assert all(message in result[what] for result in ranks[1])
