"""With inter-document masking, each document gets what it gets alone. Pads are never counted."""

import collections
import functools
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from megatron_patches import load_run
from tests.cluster.support import ROOT
from tests.support import oracles
from tests.support.corpus import EOD, MASKING, PAD, PADS, STOCK, random_documents, write_corpus
from tests.support.routing import Tape, as_array, logits
from tests.support.training import CP, EP, PP, TP
from tests.training.nano import train, trained
from tests.training.test_layouts import DEEP, FULL, INTERLEAVED, SELECTIVE, SHORT

DEEPSEEK = str(ROOT / "tests/model/deepseek-v3.yaml")
TOP_K = 3
FP32, ONE_STEP = "megatron.bf16=false", ("megatron.train_iters=1", "megatron.eval_iters=0")
RESET = ("megatron.reset_attention_mask=true", "megatron.reset_position_ids=true")


def rare(*values, **options):
    return pytest.param(*values, marks=pytest.mark.matrix, **options)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("text") / "tokens", random_documents())


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("padded") / "tokens", random_documents(pads=9))


def pieces(row):
    """The documents in a row of tokens, by their end token."""
    ends = [*(np.flatnonzero(row[:-1] == EOD) + 1), len(row)]
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


class Alone:
    """After a step without learning, runs each of its documents through the model alone, and unmasked.

    It compares what enters the heads, MTP's too, and attention's keys, which show RoPE's positions.
    """

    def on_train_start(self, context):
        from megatron.core.utils import unwrap_model

        self.model, self.calls, self.learners = unwrap_model(context.model[0]), [], []
        self.model.register_forward_pre_hook(lambda _, args: self.calls.append([args[0]]))
        for name, module in self.model.named_modules():
            if name == "output_layer":
                module.register_forward_pre_hook(lambda _, args: self.calls[-1].append(as_array(args[0])))
            elif name.endswith("core_attention"):
                module.register_forward_pre_hook(lambda _, args: self.calls[-1].append(as_array(args[1])))
        self.model.mtp.register_forward_hook(self.note_learners)

    def note_learners(self, module, args, states):
        if states.requires_grad:
            states.register_hook(lambda grad: self.learners.append(as_array(grad).any(-1)))

    @torch.no_grad()
    def on_train_end(self, context):
        batches, self.result = list(self.calls), collections.defaultdict(list)
        self.model.eval()
        for (tokens, *together), learners in zip(batches, self.learners, strict=True):
            for row, ids in enumerate(tokens):
                self.result["rows"].append((ids.cpu().numpy(), learners[:, row].reshape(-1, len(ids))))
                for piece in pieces(ids.cpu().numpy()):
                    document = ids[None, piece]
                    self.model(document, torch.arange(document.numel(), device=ids.device)[None], None)
                    pairs = zip(together, self.calls[-1][1:], strict=True)
                    self.result["errors"].append([abs(a[piece, row] - b[:, 0]).max() for a, b in pairs])


def compared_with_alone(folder, *flags):
    still = ("balancer=frozen", "megatron.lr=0", "megatron.min_lr=0", "megatron.mtp_num_layers=2")
    (result,) = train(folder, *still, FP32, *ONE_STEP, *flags, probe=Alone()).ok().results
    return np.array(result["errors"]), result["rows"]


@pytest.mark.parametrize(
    "flags",
    [
        (MASKING,),
        pytest.param((MASKING, "megatron.seq_length=128"), marks=pytest.mark.gpu),
        (MASKING, "architecture=qwen3-next", "kernels=megatron"),
        rare((MASKING, "architecture=qwen3-next")),
        rare((MASKING, "kernels=megatron")),
        (MASKING, *STOCK),
        rare((*RESET, *STOCK)),
        rare(RESET),
        rare((MASKING, *STOCK, "megatron.position_embedding_type=none")),
        rare((MASKING, *STOCK, "megatron.window_size=3,0")),
        rare((MASKING, "megatron.mtp_use_repeated_layer=true")),
        rare((MASKING, "megatron.micro_batch_size=1", "megatron.seq_length=75")),
    ],
    ids=" ".join,
)
def test_each_document_gets_what_it_gets_alone(tmp_path, text, flags):
    errors, rows = compared_with_alone(tmp_path, *text, *flags)
    assert len(errors) > 2 * len(rows) and errors.max() < 1e-4
    for tokens, learners in rows:
        for depth in (1, 2):  # an MTP module learns where no document ends before its target
            before_target = np.lib.stride_tricks.sliding_window_view(tokens, depth + 1)
            assert learners[depth].tolist() == [*(before_target != EOD).all(-1), *[False] * depth]


def test_latent_attention_keeps_documents_apart(tmp_path, text):
    """Its keys do not restart their positions, so only what enters the two heads is the same."""
    still = ("balancer=frozen", "megatron.lr=0", "megatron.min_lr=0", "megatron.train_iters=1")
    outcome = train(tmp_path, *text, MASKING, *still, config=DEEPSEEK, probe=Alone())
    assert np.array(outcome.ok().results[0]["errors"])[:, -2:].max() < 1e-4


@pytest.mark.matrix
def test_without_masking_documents_see_each_other(tmp_path, text):
    errors, _ = compared_with_alone(tmp_path, *text)
    assert (errors.max(0) > 0.1).all()


def test_reset_position_ids_restarts_rope_and_masks_nothing(tmp_path, text):
    attention_first = "megatron.linear_attention_freq=[0,1]"
    errors, _ = compared_with_alone(tmp_path, *text, attention_first, "megatron.reset_position_ids=true")
    assert errors[:, 0].max() < 1e-4 and (errors.max(0)[1:] > 0.1).all()


class TokenTape(Tape):
    """Also each micro-batch's tokens, as [time, batch]; those of validation are under step None."""

    def on_train_start(self, context):
        super().on_train_start(context)
        context.model[0].register_forward_pre_hook(self.note_tokens)

    def note_tokens(self, model, args):
        self.result["tokens", self.step].append(args[0].T.cpu().numpy())

    def note(self, row, router, inputs):
        if self.step is None:
            self.result[None, row].append((as_array(inputs[0]), as_array(router.expert_bias)))
        super().note(row, router, inputs)


def real_tokens(tokens_SB, is_mtp, masking):
    """An MTP router's token is the next one, if the sequence and the document have one."""
    if not is_mtp:
        return tokens_SB != 0
    real = (tokens_SB[1:] != 0) & ((tokens_SB[:-1] != EOD) | (not masking))
    return np.pad(real, ((0, 1), (0, 0)))


@pytest.mark.parametrize(
    ("balancer", "flags"),
    [
        ("quantile", ()),
        ("id", (MASKING,)),
        rare("quantile", (MASKING, "kernels=megatron", FULL)),
        rare("id", STOCK),
    ],
    ids=str,
)
def test_only_real_tokens_are_counted(tmp_path, padded, balancer, flags):
    flags = (*padded, PADS, FP32, f"balancer={balancer}", "megatron.train_iters=2", *flags)
    (tape,) = train(tmp_path, *flags, probe=TokenTape()).ok().results
    run, trained_tokens = load_run(tmp_path), 0

    def real_scores(step, row, weights):
        calls = zip(tape["tokens", step], tape[step, row], strict=True)
        real = functools.partial(real_tokens, is_mtp=run.is_mtp[row], masking=MASKING in flags)
        return oracles.sigmoid(logits(weights)(np.concatenate([x[real(ids)] for ids, (x, *_) in calls])))

    for step in (1, 2):
        trained_tokens += np.count_nonzero(tape["tokens", step])
        assert run.tokens[step - 1] == trained_tokens < 0.9 * 128 * step
        for row in range(len(run.is_mtp)):
            _, bias, weights = tape[step, row][0]
            scores = real_scores(step, row, weights)
            assert run.counts[step - 1, row].tolist() == oracles.top_counts(scores + bias, TOP_K).tolist()
            if balancer == "quantile":
                error = run.bias[step - 1, row] - oracles.exact_quantile(scores, bias, TOP_K)
                assert np.ptp(error) <= 2 * (np.ptp(bias) + 2) / 1000 + 1e-6
    for row in range(len(run.is_mtp)):
        tape["tokens", "first"], tape["first", row] = tape["tokens", None][:2], tape[None, row][:2]
        scores = real_scores("first", row, tape["last", row])
        counts = oracles.top_counts(scores + tape[None, row][0][1], TOP_K)
        assert run.validation["maxvio"][0, row] == pytest.approx(counts.max() / counts.mean() - 1)


@pytest.mark.matrix
def test_a_hugging_face_tokenizers_pad_token_in_a_blend(tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(EOD + 1)}, "w0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token=f"w{PAD}", eos_token=f"w{EOD}")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    for name in "ab":
        _, *flags = write_corpus(tmp_path / name, [[*range(1, 16), EOD, *[PAD] * 16]] * 100)
    flags += [
        "megatron.tokenizer_type=HuggingFaceTokenizer",
        f"megatron.tokenizer_model={tmp_path}/tokenizer",
    ]
    run = trained(tmp_path / "run", f"data=[{tmp_path}/a, {tmp_path}/b]", *flags, PP, ranks=2)
    assert run.assignments.tolist() == [[4 * 16 * TOP_K, 4 * 16 * TOP_K, 4 * 15 * TOP_K]] * 4


class NoisyPads:
    """Gives the MoE layers other inputs at the pads, and leaves the pads' outputs out of the model."""

    def __init__(self, noise):
        self.noise = noise

    def on_data_init_start(self, context):
        self.layers = [module for module in context.model[0].modules() if hasattr(module, "router")]
        for layer in self.layers:
            layer.register_forward_pre_hook(self.disturb, with_kwargs=True)

    def on_train_start(self, context):
        for layer in self.layers:  # after the hook that measures the output
            layer.register_forward_hook(lambda _, args, out: (out[0].masked_fill(self.pads, 0), None))

    def disturb(self, layer, args, kwargs):
        self.pads = kwargs["padding_mask"].T[..., None]
        return (args[0] + self.noise * self.pads,), kwargs


@pytest.mark.parametrize("balancer", ["aux_loss", rare("adaptive"), rare("quantile")])
def test_nothing_recorded_depends_on_what_pads_hold(tmp_path, padded, balancer):
    calibration = ["balancer.calibration=0"] if balancer == "adaptive" else []
    flags = (*padded, PADS, FP32, f"balancer={balancer}", *calibration, "megatron.train_iters=2")
    quiet, noisy = (trained(tmp_path / str(n), *flags, probe=NoisyPads(n)) for n in (0, 5))
    for name in set(quiet.records.dtype.names) - {"step_seconds", "look_ahead_seconds"}:
        np.testing.assert_allclose(noisy.records[name], quiet.records[name], 1e-4, 1e-6, err_msg=name)
    assert np.isfinite(quiet.output_magnitude[-1]).all()


def test_adaptive_measures_sequences_that_are_mostly_pads(tmp_path):
    tokens = np.random.default_rng(0).integers(1, PAD, (200, 9))
    data = write_corpus(tmp_path / "tokens", [[*row, *[PAD] * 23] for row in tokens])
    run = trained(tmp_path / "run", *data, PADS, MASKING, "balancer=adaptive", *ONE_STEP)
    assert run.assignments[0].tolist() == [4 * 9 * TOP_K, 4 * 9 * TOP_K, 4 * 8 * TOP_K]
    assert (run.bias_span[0] > 1e-2).all()  # with nothing to measure, its unit would be 1e-6


@pytest.mark.gpu
def test_half_precision_kernels_train_like_fp32(shared, tmp_path, padded):
    """With the kernels that the machine has: fla's, Transformer Engine's attention, and our Triton ones."""
    sizes = [f"megatron.linear_{side}_head_dim=32" for side in ("key", "value")]
    common = (*padded, *sizes, MASKING, PADS, "megatron.seq_length=128")
    start = f"megatron.pretrained_checkpoint={shared(*common, FP32)}"
    backend = f"megatron.gdn_kernel_backend={'fla' if find_spec('fla') else 'torch'}"
    half, full = trained(tmp_path, *common, start, backend), load_run(shared(*common, start, FP32))
    np.testing.assert_array_equal(half.assignments, full.assignments)
    np.testing.assert_allclose(half.lm_loss, full.lm_loss, rtol=3e-3)
    np.testing.assert_allclose(half.grad_norm, full.grad_norm, rtol=5e-2)


FOUR_STAGES = "megatron.pipeline_model_parallel_size=4"
#: The ranks, the settings, and the cases that `make test` covers.
LAYOUTS = {
    "ep": (2, [EP], ""),
    "ep-stock-kernels": (2, [EP, "kernels=megatron"], ""),
    "tp-pp": (4, [TP, PP], "both-id"),
    "middle-stages": (4, [FOUR_STAGES], ""),
    "interleaved": (2, [*INTERLEAVED, FULL], "both-id"),
    "interleaved-tp": (4, [*INTERLEAVED, TP], ""),
    "cp": (2, [CP], "both-id"),
    "cp-4": (4, ["megatron.context_parallel_size=4"], ""),
    "tp-cp-ep": (4, [TP, CP, EP], ""),
    "pp-cp": (4, [PP, CP, FULL], ""),
    "pp-recompute-parts": (2, [PP, SELECTIVE, "megatron.recompute_modules=[core_attn,moe,gdn]"], ""),
    "recompute-block": (1, [FULL, "megatron.recompute_method=block", "megatron.recompute_num_layers=3"], ""),
    "one-micro-batch": (1, ["megatron.micro_batch_size=8"], ""),
}
DATA = {"both": (MASKING, PADS), "masking": (MASKING,), "pads": (PADS,)}
PAIRS = [
    *((layout, f"{data}-id") for layout in LAYOUTS for data in DATA),
    *(
        (layout, f"both-{balancer}")
        for layout in ("ep", "tp-pp", "interleaved", "cp")
        for balancer in ("quantile", "aux_loss", "adaptive")
    ),
    *((layout, "both-id-qwen3") for layout in ("tp-pp", "interleaved", "cp")),
    *((layout, "both-id-stock") for layout in ("tp-pp", "middle-stages")),
]
#: Without these, Megatron averages each rank's part of a micro-batch on its own, whatever its real tokens.
PER_TOKEN = ("megatron.calculate_per_token_loss=true", "megatron.mtp_normalize_loss_by_main_tokens=true")
MODELS = {"qwen3": ("architecture=qwen3-next",), "stock": STOCK}


@pytest.mark.parametrize(
    ("layout", "case"), [pair if pair[1] == LAYOUTS[pair[0]][2] else rare(*pair) for pair in PAIRS]
)
def test_a_layout_gives_the_result_of_one_rank(shared, tmp_path, padded, layout, case):
    (ranks, flags, _), (data, balancer, *model) = LAYOUTS[layout], case.split("-")
    model = (*padded, FP32, *MODELS.get("".join(model), ()))
    seed = shared(*model, *DEEP, *ONE_STEP)
    common = (*model, *SHORT, *DATA[data], f"balancer={balancer}", f"megatron.pretrained_checkpoint={seed}")
    if layout == "one-micro-batch" or ("cp" in layout and data != "masking"):
        common = (*common, *PER_TOKEN)
    run, one = trained(tmp_path, *common, *flags, ranks=ranks), load_run(shared(*common))

    np.testing.assert_array_equal(run.counts[0], one.counts[0])
    np.testing.assert_array_equal(run.assignments, one.assignments)
    np.testing.assert_array_equal(run.tokens, one.tokens)
    np.testing.assert_allclose(run.lm_loss, one.lm_loss, rtol=1e-5)
    np.testing.assert_allclose(run.validation["maxvio"], one.validation["maxvio"], atol=0.02)
    np.testing.assert_allclose(run.bias, one.bias, atol=2e-3)
    np.testing.assert_allclose(run.grad_norm, one.grad_norm, rtol=1e-3)
    np.testing.assert_allclose(run.validation["lm_loss"], one.validation["lm_loss"], rtol=1e-5)


@pytest.mark.matrix
def test_a_run_resumes_and_skips_steps_on_every_rank(tmp_path, padded):
    flags = (*padded, MASKING, PADS, TP, "megatron.iterations_to_skip=3", "megatron.lr_decay_iters=4")
    train(tmp_path / "parts", *flags, "megatron.exit_interval=2", ranks=2).ok()
    for folder in ("parts", "whole"):
        train(tmp_path / folder, *flags, ranks=2).ok()
    oracles.assert_same_records(tmp_path / "parts", tmp_path / "whole")
    one_rank = trained(tmp_path / "one", *flags, "megatron.tensor_model_parallel_size=1")
    np.testing.assert_array_equal(load_run(tmp_path / "whole").assignments, one_rank.assignments)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "flags",
    [
        ("megatron.bf16=true", CP),
        ("megatron.num_workers=1", EP),
        ("megatron.mtp_kl_loss_weight=0.5", "megatron.calculate_per_token_loss=true", CP),
        ("megatron.moe_expert_capacity_factor=1", "megatron.moe_z_loss_coeff=1e-3", TP),
        ("data=null", "megatron.mock_data=true", PP),
        ("megatron.mlp_chunks_for_training=3", "megatron.dataloader_type=cyclic", TP),
    ],
    ids=" ".join,
)
def test_other_options_train(tmp_path, padded, flags):
    run = trained(tmp_path, *padded, MASKING, PADS, *flags, ranks=2)
    assert np.isfinite(run.lm_loss).all() and (run.assignments[:, -1] < run.assignments[:, 0]).all()
