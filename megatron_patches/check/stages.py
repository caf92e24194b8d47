"""The stages of `idbal check` in their order, on one rank."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron_patches.check import cost, counts, fast_path, links, real_model, scratch, slow_nodes, versions
from megatron_patches.check.child import Work
from megatron_patches.check.lines import (
    DOES_NOT_APPLY,
    FAILED,
    NOT_RUN,
    OK,
    Line,
    by_value,
    duration,
    listed,
    name_ranks,
)
from megatron_patches.check.ranks import Ranks, StageFailed
from megatron_patches.check.survey import Survey, in_scratch, survey
from megatron_patches.config import Config
from megatron_patches.errors import UserError
from megatron_patches.runs.store import load_run

_REAL_MODEL = ("steps", "counts", "biases", "memory", "speed", "save", "whole run", "resume")
LINES = ("config", "versions", "folder", "links", "slow nodes", "fast path", *_REAL_MODEL)
#: No exchange between ranks takes this long, so a broken link need not wait for --timeout.
LINK_SECONDS = 120


class Refused(Exception):
    """What `idbal train` would say of the config, once for all ranks."""


class Check:
    """Every rank makes the same calls, and gets the same lines. Rank 0 prints them."""

    def __init__(self, ranks: Ranks, place: Path | None) -> None:
        self.ranks, self.hosts, self.place = ranks, ranks.hosts, place
        self.lines: dict[str, Line] = {}
        #: The scratch folder, which rank 0 makes and owns.
        self.folder: Path | None = None
        self._scratch: scratch.Scratch | None = None
        #: This rank's output in each stage.
        self._logs: dict[str, str] = {}

    def run(self, config: Config | UserError) -> None:
        if not self._passes("config", partial(self._check_config, config)):
            return
        assert isinstance(config, Config)
        can_write = self._passes("folder", self._check_folder)
        if self._passes("links", self._check_links) and can_write:
            self._passes("fast path", partial(self._check_fast_path, config))
            if self._passes("steps", partial(self._check_steps, config)) and self.lines["steps"].status == OK:
                self._passes("resume", partial(self._check_resume, config))

    def clean_up(self) -> None:
        if self._scratch:
            self._scratch.unlock()
            scratch.remove(self._scratch.path)

    def conclude(self, seconds: float) -> int:
        failed = [line.name for line in self.lines.values() if line.status == FAILED]
        self._show(*(Line(name, NOT_RUN, "") for name in LINES if name not in self.lines))
        outcome = f"FAILED: {', '.join(failed)}" if failed else "Every check has passed"
        self.say(f"\n{outcome}. It took {duration(seconds)}.")
        return int(bool(failed))

    def say(self, text: str, file: Any = None) -> None:
        if self.ranks.rank == 0:
            print(text.rstrip(), file=file, flush=True)

    def _show(self, *lines: Line) -> None:
        for line in lines:
            self.lines[line.name] = line
            self.say(str(line))

    def _passes(self, name: str, stages: Callable[[], None]) -> bool:
        """Run the stages behind the line `name`. One that crashes or hangs fails that line."""
        self._logs.clear()
        try:
            stages()
        except StageFailed as failure:
            self._show(self._with_logs(Line(name, FAILED, str(failure))))
        return self.lines[name].status != FAILED

    def _stage[T](self, name: str, work: Work[T], timeout: float | None = None) -> T:
        return self.ranks.run(work, partial(self._logs.__setitem__, name), timeout)

    def _judge(self, value: Any, judge: Callable[[list[Any]], Sequence[Line]]) -> None:
        self._show(*map(self._with_logs, self.ranks.agree(value, judge)))

    def _with_logs(self, line: Line) -> Line:
        """Keep the logs behind a failed line, and add where they are."""
        if line.status != FAILED or not self._logs:
            return line
        folder = self.ranks.agree(None, lambda _: scratch.log_folder(self.folder, self._run))
        for stage, output in self._logs.items():
            scratch.keep_log(folder, self.folder, stage, self.ranks.rank, output)
        self._logs.clear()
        self.ranks.agree(None, list)  # before rank 0 removes Megatron's logs
        return line._replace(detail=f"{line.detail}\nlogs: {folder}")

    def _check_config(self, config: Config | UserError) -> None:
        self._refuse(config)
        assert isinstance(config, Config)
        self._run = Path(config.run.dir)
        found = self._stage("config", partial(survey, config))
        self._logs.clear()
        self._refuse(found)
        assert not isinstance(found, UserError)
        self.survey: Survey = self.ranks.agree(
            found[0] if self.ranks.rank == 0 else None, lambda all_: all_[0]
        )
        nodes = len(self.ranks.nodes)
        detail = f"{self.survey.description}; {nodes} node{'s' * (nodes > 1)}; {self.survey.run}"
        self._show(Line("config", OK, "\n".join([detail, *self.survey.notes])))
        self._judge(found[1], lambda all_: [versions.judge(all_, self.hosts)])

    def _refuse(self, outcome: object) -> None:
        error = str(outcome) if isinstance(outcome, UserError) else None
        causes = self.ranks.agree(error, lambda errors: by_value(dict(enumerate(errors))))
        errors = [
            f"Error{f' on {name_ranks(ranks, self.hosts)}' * (len(causes) > 1)}: {cause}"
            for cause, ranks in causes
            if cause
        ]
        if errors:
            raise Refused(listed(errors, "\n"))

    def _check_folder(self) -> None:
        def make(_: object) -> Path | str:
            try:
                self._scratch = scratch.Scratch(self.survey.run, self.place)
            except (UserError, OSError) as error:
                return str(error)
            self.folder = self._scratch.path
            if self.survey.shrunk:
                fast_path.write_tokens(self.folder / "tokens", self.survey.shrunk)
            return self.folder

        if isinstance(folder := self.ranks.agree(None, make), str):
            raise StageFailed(folder)
        self.folder = folder
        os.environ.setdefault("IDBAL_CACHE_DIR", str(folder / "compile-cache"))  # the jobs compile once
        self._stage("folder", partial(scratch.try_writing, folder, self.ranks.rank))
        self._show(Line("folder", OK, f"every rank sees and writes {folder.parent}"))

    def _check_links(self) -> None:
        groups, nodes, gpu = self.survey.groups, self.ranks.nodes, bool(self.survey.gpu)
        self._judge(
            self._stage(
                "links", partial(links.measure, groups, nodes, self.survey.backend, gpu), LINK_SECONDS
            ),
            lambda all_: [
                links.judge(all_, list(groups), nodes, self.hosts),
                slow_nodes.judge(all_, nodes, self.hosts, gpu),
            ],
        )

    def _check_fast_path(self, config: Config) -> None:
        assert self.folder
        if self.survey.shrunk is None:
            reason = "kernels=megatron is stock Megatron" if self.survey.real else "nothing is trained"
            self._show(Line("fast path", DOES_NOT_APPLY, reason))
            return
        config, flags = replace(config, data=[str(self.folder / "tokens")]), self.survey.shrunk
        runs = self.folder / "fast", self.folder / "stock"
        ours = self._stage("fast", partial(fast_path.take_step, in_scratch(config, flags, runs[0])))
        stock = fast_path.as_stock(in_scratch(config, flags, runs[1]), runs[0])
        self._judge(
            self._stage("stock", lambda tell: fast_path.compare(ours, fast_path.take_step(stock, tell))),
            lambda all_: [fast_path.judge(all_, runs, self.survey, self.hosts)],
        )

    def _real_job(self, config: Config, resumes: bool) -> real_model.Record:
        assert self.folder and self.survey.real
        job = in_scratch(config, self.survey.real, self.folder / "real")
        return self._stage("real", partial(real_model.run_job, job, resumes))

    def _check_steps(self, config: Config) -> None:
        def judge(records: list[real_model.Record]) -> list[Line]:
            assert self.folder
            if (steps := real_model.judge_steps(records)).status == FAILED:
                return [steps]
            run = load_run(self.folder / "real")
            return [
                steps,
                counts.judge_counts(records, run),
                counts.judge_biases(records, run, self.hosts),
                cost.memory(records, self.hosts),
                cost.speed(records, self.survey.gpu),
                cost.save(records, self.survey, run.folder),
                cost.whole_run(records, self.survey),
            ]

        if self.survey.real is None:
            self._show(*(Line(name, DOES_NOT_APPLY, "megatron.skip_train is set") for name in _REAL_MODEL))
            return
        self._first_job = self._real_job(config, resumes=False)
        self._judge(self._first_job, judge)

    def _check_resume(self, config: Config) -> None:
        pair = self._first_job, self._real_job(config, resumes=True)
        self._judge(pair, lambda pairs: [real_model.judge_resume(pairs, self.survey, self.hosts)])
