"""Steps and samples in closed form, against Megatron's calculator taken step by step."""

from hypothesis import given
from hypothesis import strategies as st
from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator

from megatron_patches.megatron_args import batches


@given(
    st.dictionaries(st.integers(1, 60), st.integers(1, 9), max_size=4),
    st.sampled_from(["train_iters", "train_samples"]),
    st.integers(1, 80),
)
def test_a_schedule_adds_up_from_any_step(later, unit, length):
    text = " ".join(f"{4 * start}:{size}" for start, size in ({0: 3} | later).items())
    calculator, read = StepBatchsizeNumMicroBatchesCalculator(1, 1, False, -1, text, 4), [0]
    while (len(read) - 1 if unit == "train_iters" else read[-1]) < length:
        calculator.update(read[-1], True)
        read.append(read[-1] + calculator.get_current_global_batch_size())
    flags = {"step_batch_size_schedule": text, "seq_length": 4, unit: length}
    assert batches.total_steps(flags) == len(read) - 1
    assert {batches.total_samples(flags, step, samples) for step, samples in enumerate(read)} == {read[-1]}
