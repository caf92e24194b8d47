"""The integers that each rank adds up for each router, in the same all-reduce as the counts."""

TALLIES = (
    *("micro_peaks", "rank_peaks", "dropped", "frozen", "overridden", "output_sum", "output_calls"),
    *("loss_sum", "loss_tokens"),
)
#: A float travels as a multiple of this.
RESOLUTION = 2.0**-30
