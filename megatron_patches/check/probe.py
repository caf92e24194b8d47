"""What the callbacks of all the check's jobs do: tell how far the job is, and end it without a save."""

from collections.abc import Callable

from megatron.training import get_run_config
from megatron.training.async_utils import maybe_finalize_async_save
from megatron.training.callbacks import Callback, CallbackContext


class Probe(Callback):
    def __init__(self, tell: Callable[[str], None]) -> None:
        self.tell = tell
        tell("connecting")

    def on_setup_start(self, context: CallbackContext) -> None:
        self.tell("building the model, and loading any checkpoint")

    def on_data_init_start(self, context: CallbackContext) -> None:
        self.tell("building the data's index")

    def on_train_step_start(self, context: CallbackContext) -> None:
        self.tell(f"in step {context.train_state.iteration + 1}")

    def on_train_end(self, context: CallbackContext) -> None:
        self.tell("ending")

    def stop_after_this_step(self) -> None:
        """Megatron saves whenever it stops, unless it has nowhere to."""
        maybe_finalize_async_save(blocking=True)
        config = get_run_config()
        config.train.exit_interval, config.checkpoint.save = 1, None
