"""The same scalars for wandb and TensorBoard, on the writers that Megatron has opened."""

import math
from typing import Any

import numpy as np

from megatron_patches.loggers.recorder import Listener
from megatron_patches.metrics.alarms import Alarm
from megatron_patches.metrics.signals import ROUTER_SIGNALS, Array, load_over_mean
from megatron_patches.metrics.summary import Summary, router_groups
from megatron_patches.metrics.thinning import kept_indices
from megatron_patches.runs.store import load_run, router_names

#: Deeper models get charts for this many evenly spaced routers; the run folder has them all.
MAX_LAYER_CHARTS = 64
HEAT_MAP_OCTAVES = 3
#: A resumed job sends all of the last steps that wandb lacks, up to this many, and as many of the older.
CATCH_UP_STEPS = 10_000


class Dashboard(Listener):
    def start(self, info: dict[str, Any], history: Array) -> None:
        self.groups = router_groups(np.array(info["is_mtp"]))
        names = router_names(info)
        charted = np.unique(np.linspace(0, len(names) - 1, MAX_LAYER_CHARTS).round().astype(int))
        self.layer_keys = {i: "{}_{:0>2}".format(*names[i].lower().split()) for i in charted}

    def log(self, scalars: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def step(self, records: Array, counts_RE: Array) -> None:
        self.log_record(records[0])

    def log_record(self, record: Any) -> None:
        names = ("tokens", "lm_loss", "grad_norm", "step_seconds", "look_ahead_seconds")
        scalars = {f"train/{name}": record[name] for name in names if name in record.dtype.names}
        scalars["backbone/maxvio_floor"] = record["maxvio_floor"]
        scalars |= self._group_means(record, ROUTER_SIGNALS)
        for group, routers in self.groups.items():
            scalars[f"{group}/maxvio_worst_layer"] = record["maxvio"][routers].max()
        for signal in ("maxvio", "minvio"):
            scalars |= {f"{signal}_by_layer/{key}": record[signal][i] for i, key in self.layer_keys.items()}
        self._log_finite(scalars, record)

    def validation(self, record: Any) -> None:
        scalars = {"lm_loss": record["lm_loss"]} | self._group_means(record, ("maxvio", "minvio"))
        self._log_finite(
            {f"validation/{key.replace('/', '_')}": value for key, value in scalars.items()}, record
        )

    def _group_means(self, record: Any, signals: tuple[str, ...]) -> dict[str, Any]:
        values = np.stack([record[signal] for signal in signals])
        return {
            f"{group}/{signal}": mean
            for group, routers in self.groups.items()
            for signal, mean in zip(signals, values[:, routers].mean(-1), strict=True)
        }

    def _log_finite(self, scalars: dict[str, Any], record: Any) -> None:
        self.log(
            {key: value.item() for key, value in scalars.items() if math.isfinite(value)}, int(record["step"])
        )


class TensorBoard(Dashboard):
    def __init__(self, writer: Any) -> None:
        self.writer = writer

    def start(self, info: dict[str, Any], history: Array) -> None:
        from tensorboard.compat.proto import event_pb2  # type: ignore[import-untyped]

        super().start(info, history)
        if len(history):  # has TensorBoard drop the steps that a killed job logged after its checkpoint
            restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            step = int(history["step"][-1]) + 1
            self.writer.file_writer.add_event(event_pb2.Event(session_log=restart), step)

    def log(self, scalars: dict[str, float], step: int) -> None:
        for key, value in scalars.items():
            self.writer.add_scalar(key, value, step)

    def flush(self) -> None:
        self.writer.flush()


class Wandb(Dashboard):
    #: The settings that become config columns, beside the balancer's.
    columns: tuple[str, ...] = ("experiment", "architecture", "kernels")

    def __init__(self, run: Any, config: dict[str, Any]) -> None:
        self.run, self.config = run, config

    def start(self, info: dict[str, Any], history: Array) -> None:
        super().start(info, history)
        settings = self.config["balancer"]
        columns = {f"balancer_{key}": value for key, value in settings.items() if key != "name"}
        columns |= {key: self.config[key] for key in self.columns}
        self.run.config.update({"balancer": settings["name"]} | columns, allow_val_change=True)
        self.summary = Summary(np.array(info["is_mtp"])).extend(history)
        self.first_new_step = self.run.step
        self.catch_up(history[np.searchsorted(history["step"], self.first_new_step) :])

    def catch_up(self, missing: Array) -> None:
        """A killed job takes its last uploads with it, and an offline run starts empty."""
        validation = {record["step"]: record for record in load_run(self.config["run"]["dir"]).validation}
        # The other ranks wait meanwhile, so a long run's older steps are thinned.
        older = max(0, len(missing) - CATCH_UP_STEPS)
        worst = missing["maxvio"][:older].max(-1)
        kept = np.isin(missing["step"], list(validation))
        kept[older:] = kept[kept_indices(worst, worst, worst, CATCH_UP_STEPS // 2)] = True
        for record in missing[kept]:
            self.log_record(record)
            if record["step"] in validation:
                self.validation(validation[record["step"]])

    def log(self, scalars: dict[str, Any], step: int) -> None:
        if step >= self.first_new_step:  # earlier ones came from the job that this one resumes
            self.run.log(scalars, step=step)

    def step(self, records: Array, counts_RE: Array) -> None:
        super().step(records, counts_RE)
        self.summary.extend(records)
        step, intervals = int(records["step"][0]), self.config["run"]
        if step % intervals["signals_every"] == 0:
            self.flush()
        if step % intervals["window"] == 0:
            self.log({"loads/heat_map": heat_map(counts_RE)}, step)

    def alarm(self, alarm: Alarm) -> None:
        self.run.alert(title=f"Training: {alarm.kind}", text=alarm.message, level="WARN")

    def flush(self) -> None:
        self.run.summary.update(self.summary.values())


def heat_map(counts_RE: Array) -> Any:
    import wandb
    from matplotlib import colormaps

    octaves = np.log2(load_over_mean(counts_RE).clip(2.0**-HEAT_MAP_OCTAVES, 2.0**HEAT_MAP_OCTAVES))
    pixels = colormaps["RdBu_r"](octaves / (2 * HEAT_MAP_OCTAVES) + 0.5, bytes=True)[..., :3]
    routers, experts = counts_RE.shape
    pixels = pixels.repeat(max(4, 256 // routers), axis=0).repeat(max(1, 768 // experts), axis=1)
    caption = "Rows: layers from the top, then MTP. Columns: experts. Red: 8x the mean load. Blue: an eighth."
    return wandb.Image(pixels, caption=caption)
