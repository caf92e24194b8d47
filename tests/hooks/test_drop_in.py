"""The callback and `idbal wrap`, on a script that knows nothing of this package."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from megatron_patches import load_run
from megatron_patches.errors import UserError
from megatron_patches.train.wrap import split_arguments
from tests.hooks.stock_models import DEEPSEEK, MIXTRAL, SCRIPT, TOKENS_A_STEP, TOP_K
from tests.support.ranks import on_ranks
from tests.support.routing import Tape, assert_adaptive_replays
from tests.support.training import as_callback

GAIN = 0.05  # large enough for the bias to change choices within four steps
SETTINGS = ["device=cpu", f"balancer.ki={GAIN}", f"balancer.kd={GAIN}", "run.loads_every=1"]


def idbal(*words):
    from megatron_patches import cli

    sys.argv[:] = ["idbal", *words]
    try:
        cli.main()
    except SystemExit as stop:
        sys.stdout.flush()
        sys.stderr.flush()
        if stop.code:
            os._exit(stop.code)


def with_callback(folder, *flags):
    from megatron_patches.hardware import Hardware
    from megatron_patches.train.adapt import adapt_megatron

    adapt_megatron(Hardware())
    from megatron_patches.hooks import BalancerCallback
    from tests.hooks import pretrain_gpt

    sys.argv[1:] = flags
    pretrain_gpt.main([BalancerCallback({"ki": GAIN, "kd": GAIN}, run_dir=folder, loads_every=1)])


def wrap(folder, *flags, settings=SETTINGS, **options):
    return on_ranks(idbal, "wrap", *settings, f"run.dir={folder}", SCRIPT, *flags, **options)


def choose(scores_TE, groups):
    """Top-2, from the one group whose two best scores add up to the most."""
    by_group = scores_TE.reshape(len(scores_TE), groups, -1)
    best = np.sort(by_group)[..., -TOP_K:].sum(-1).argmax(-1)
    allowed = np.where(np.arange(groups)[None, :, None] == best[:, None, None], by_group, -np.inf)
    return np.argsort(allowed.reshape(scores_TE.shape))[:, -TOP_K:]


def assert_replays(folder, trace, layers, groups=1):
    """Routes the script's own logits and applies the paper's rule, in float64. MIXTRAL has a softmax."""
    run, ranks = load_run(folder), [torch.load(path) for path in trace.parent.glob(f"{trace.name}.*")]
    assert run.steps.tolist() == [1, 2, 3, 4] and sorted(ranks[0][1]) == layers
    assert run.counts.shape[:2] == (4, len(layers)) and not run.is_mtp.any()
    experts, swayed = run.counts.shape[2], 0
    for row, layer in enumerate(layers):
        bias, last_error = np.zeros(experts), np.zeros(experts)
        for step in run.steps:
            counts = np.zeros(experts, int)
            for logits, used_bias, chosen in (call for rank in ranks for call in rank[step][layer]):
                scores = (logits.double().sigmoid() if groups > 1 else logits.double() / 4).numpy()
                expected = choose(scores + bias, groups)
                np.testing.assert_allclose(used_bias, bias, atol=1e-6)
                assert chosen.nonzero()[:, 1].tolist() == np.sort(expected).ravel().tolist()
                swayed += (np.sort(expected) != np.sort(choose(scores, groups))).sum()
                counts += np.bincount(expected.ravel(), minlength=experts)
            assert counts.sum() == TOKENS_A_STEP * TOP_K
            assert run.counts[step - 1, row].tolist() == counts.tolist()
            error = 1 - counts / counts.mean()
            change = error - last_error
            bias = bias + GAIN * error + GAIN * (last_error * change > 0) * change
            bias, last_error = bias - bias.mean(), error
            np.testing.assert_allclose(run.bias[step - 1, row], bias, atol=1e-6)
            assert run.maxvio[step - 1, row] == pytest.approx(counts.max() / counts.mean() - 1)
    assert swayed > 0


def assert_same_run(folder, other):
    ours, theirs = load_run(folder), load_run(other)
    for name in ("steps", "lm_loss", "counts", "bias"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))


@pytest.mark.parametrize(("model", "layers", "groups"), [(MIXTRAL, [1, 2], 1), (DEEPSEEK, [2, 3], 4)])
def test_callback_replays_and_a_resumed_wrap_is_the_same_run(tmp_path, model, layers, groups):
    on_ranks(with_callback, tmp_path / "callback", *model, f"--trace-to={tmp_path / 'trace'}").ok()
    assert_replays(tmp_path / "callback", tmp_path / "trace", layers, groups)

    saving = [*model, "--save-interval=100", *(f"--{verb}={tmp_path / 'saved'}" for verb in ("save", "load"))]
    wrap(tmp_path / "wrap", *saving, "--status=7", "--exit-interval=2").ok()
    assert load_run(tmp_path / "wrap").steps.tolist() == [1, 2] and not (tmp_path / "wrap/finished").exists()
    outcome = wrap(tmp_path / "wrap", *saving, "--status=7")
    assert outcome.codes == [7] and "The script's last words" in outcome.output, outcome.output
    assert "iteration        4/       4" in outcome.output  # Megatron's own log stays on the console
    assert (tmp_path / "wrap/finished").exists()
    assert_same_run(tmp_path / "wrap", tmp_path / "callback")


class WithLinearBias(Tape):
    """Gives each router a learning bias in its logits, which needs Transformer Engine in a whole model."""

    def on_train_start(self, context):
        super().on_train_start(context)
        for router in self.routers:
            router.bias = torch.nn.Parameter(torch.zeros(router.num_experts), requires_grad=False)
        register_optimizer_step_post_hook(self.learn)

    def learn(self, *_):
        for router in self.routers:
            router.bias += 0.1 * torch.randn_like(router.bias)


def with_adaptive(folder, *flags):
    from megatron_patches.hardware import Hardware
    from megatron_patches.train.adapt import adapt_megatron

    adapt_megatron(Hardware())
    from megatron_patches.hooks import BalancerCallback
    from tests.hooks import pretrain_gpt

    sys.argv[1:], tape = flags, WithLinearBias()
    pretrain_gpt.main([BalancerCallback("adaptive", run_dir=folder, loads_every=1), as_callback(tape)])
    return tape.result


@pytest.mark.parametrize(("model", "groups"), [(MIXTRAL, 1), (DEEPSEEK, 4)], ids=["mixtral", "deepseek"])
def test_adaptive_calibrates_and_replays_in_another_script(tmp_path, model, groups):
    flags = [*model, "--lr=1e-2", "--recompute-granularity=selective", "--recompute-modules=moe"]
    flags.append("--moe-router-score-function=sigmoid")
    tapes = on_ranks(with_adaptive, tmp_path, *flags).ok().results
    assert tapes[0][1, 0][0][1].any()
    assert_adaptive_replays(load_run(tmp_path), tapes, TOP_K, lambda scores: choose(scores, groups))


def test_wrap_under_torchrun_with_expert_parallelism(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    ours = ["-m", "megatron_patches", "wrap", *SETTINGS, f"run.dir={tmp_path / 'a run'}"]
    theirs = [SCRIPT, *DEEPSEEK, "--expert-model-parallel-size", "2", "--trace-to", tmp_path / "trace"]
    done = subprocess.run([*torchrun, "--nproc-per-node=2", *ours, *theirs], capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    assert_replays(tmp_path / "a run", tmp_path / "trace", [2, 3], groups=4)


def test_sign_under_wrap_is_the_scripts_own_sign_balancing(tmp_path):
    plain = [*DEEPSEEK, "--moe-router-load-balancing-type=none", "--moe-aux-loss-coeff=0"]
    on_ranks(unwrapped, *plain, f"--trace-to={tmp_path / 'trace'}").ok()
    wrap(tmp_path / "run", *plain, settings=["device=cpu", "balancer=sign", "run.loads_every=1"]).ok()
    stock, run = torch.load(tmp_path / "trace.0"), load_run(tmp_path / "run")
    for step in (1, 2, 3):
        for row, layer in enumerate((2, 3)):
            np.testing.assert_allclose(run.bias[step - 1, row], stock[step + 1][layer][0][1], atol=1e-7)


def unwrapped(*flags):
    from megatron_patches.hardware import Hardware
    from megatron_patches.train.adapt import adapt_megatron

    adapt_megatron(Hardware())
    from tests.hooks import pretrain_gpt

    sys.argv[1:] = flags
    pretrain_gpt.main()


def test_quantile_on_a_stock_router_and_the_default_folder(tmp_path):
    words = ["device=cpu", "balancer=quantile", "run.loads_every=1", SCRIPT, *MIXTRAL]
    on_ranks(idbal, "wrap", *words, f"--save={tmp_path}", "--save-interval=100").ok()
    run = load_run(tmp_path / "balancing")
    assert (run.counts.sum(-1) == TOKENS_A_STEP * TOP_K).all() and run.bias[-1].any(-1).all()


@pytest.mark.parametrize(
    ("source", "status", "expected"),
    [
        (
            "import sys, beside; print(__name__, sys.argv[1:]); sys.exit(3)",
            3,
            "__main__ ['-h', 'a=b c', '--']",
        ),
        ("open('/no/such/file')", 1, "line 1, in <module>"),
        ("pass", 1, "ended without calling megatron.training.pretrain"),
        ("import torch; torch.optim.SGD([torch.ones(1)]).step()", 1, "trains without calling"),
    ],
)
def test_arguments_status_and_errors_pass_through(tmp_path, source, status, expected):
    (tmp_path / "beside.py").touch()
    (tmp_path / "it's.py").write_text(source)
    outcome = on_ranks(idbal, "wrap", "device=cpu", str(tmp_path / "it's.py"), "-h", "a=b c", "--")
    assert outcome.codes == [status] and expected in outcome.output, outcome.output


def test_a_checkout_of_another_megatron_is_refused_by_name(tmp_path):
    (tmp_path / "megatron/core").mkdir(parents=True)
    (tmp_path / "megatron/core/__init__.py").write_text("__version__ = '0.15.0rc7'")
    (tmp_path / "pretrain_gpt.py").write_text("print('started')")
    command = [sys.executable, "-m", "megatron_patches", "wrap", "device=cpu", tmp_path / "pretrain_gpt.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr
    assert "megatron-core 0.15.0rc7 is not supported" in done.stderr and "0.21.0" in done.stderr


def callback_on_version(version):
    import megatron.core

    megatron.core.__version__ = version
    with pytest.raises(UserError, match=f"megatron-core {version} is not supported.*pip install"):
        import megatron_patches.hooks  # noqa: F401


def test_the_callback_refuses_another_megatron():
    on_ranks(callback_on_version, "0.22.1").ok()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["megatron.lr=1", SCRIPT], "Megatron's flags after the script"),
        (["wandb.project=moe", SCRIPT], "--wandb-project"),
        (["kernels=auto", SCRIPT], "'kernels' does not apply"),
        (["balancr=id", SCRIPT], "Did you mean 'balancer'"),
        (["balancer.ki=-1", SCRIPT], "balancer.ki must be"),
        (["balancer=id"], "No script is given"),
        (["balancer=id", "python", SCRIPT], "The script python does not exist"),
    ],
)
def test_settings_that_do_not_apply_are_refused(words, message):
    with pytest.raises(UserError, match=message):
        split_arguments(words)


def test_a_script_whose_name_looks_like_a_setting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lr=1.py").touch()
    config, script, arguments = split_arguments(["balancer=sign", "lr=1.py", "x=1"])
    assert (config.balancer.name, script, arguments) == ("sign", "lr=1.py", ["x=1"])
