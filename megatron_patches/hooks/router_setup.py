"""Set up a job's routers before its model is built: the balancer's part, and the rest as it was trained."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from megatron.training import global_vars

from megatron_patches.checkpoint import checksums, collective, find
from megatron_patches.compat import softmax_bias
from megatron_patches.config import Config
from megatron_patches.errors import UserError
from megatron_patches.formats import RUN
from megatron_patches.hooks.checkpoints import is_local
from megatron_patches.megatron_args import router_flags, saved_routing
from megatron_patches.megatron_args.flags import Flags, is_default, plain
from megatron_patches.megatron_args.router_flags import BIAS, COEFFICIENT, KIND, PRE_SOFTMAX, SCORES
from megatron_patches.megatron_args.saved_routing import DTYPE

#: In run.json: the router flags that the script has set.
_SCRIPTS = "script_router_flags"
#: Releases up to 0.4.0 set these over a script's.
_ONCE_OVERRIDDEN = (SCORES, PRE_SOFTMAX, KIND, COEFFICIENT)


class RouterSetup:
    """Making one sets the flags in Megatron's arguments and run config. All ranks do that together."""

    def __init__(self, config: Config, is_resolved: bool) -> None:
        """`is_resolved` counts on the last rank: `idbal train` has made the flags already."""
        args, model = global_vars.get_args(), global_vars.get_run_config().model.transformer
        self.balancer = config.balancer
        before = {name: plain(getattr(model, name)) for name in router_flags.INHERITED}
        said = self._said = _set_by_script(before)

        def read() -> tuple[bool, Flags, bool]:
            source, saved = _saved()
            return is_resolved, saved, bool(source) and _is_as_it_began(config, source, said)

        self._is_resolved, self._saved, goes_on = collective.on_last_rank(read)
        if goes_on:
            said = {name: value for name, value in said.items() if name not in _ONCE_OVERRIDDEN}
        own = {name: before[name] for name in router_flags.MODEL_FLAGS}  # a script's defaults beat the rule's
        given = (before, {}) if self._is_resolved else (said, own | self._saved)
        settings = router_flags.router_settings(self.balancer, *given)
        #: The flags that are no longer as the script had them.
        self.changed = [f"{k}={value}" for k, value in settings.items() if plain(getattr(model, k)) != value]
        for name, value in settings.items():
            setattr(args, name, value)
            setattr(model, name, value)
        if settings[SCORES] == "softmax" and settings[BIAS]:
            softmax_bias.allow_softmax_bias_in_config()
        #: Whether the routers have a bias, and whether they fill a histogram.
        self.has_bias, self.has_histogram = (
            router_flags.has_bias(settings),
            settings[KIND] == router_flags.QUANTILE,
        )
        self._settings = settings

    def facts(self) -> dict[str, Any]:
        """What a script's run.json must hold."""
        return {_SCRIPTS: self._said}

    def notes(self, given: list[str] | None) -> list[str]:
        """What to tell the user. `given` are the flags that a user of `idbal train` has set."""
        lines, settings = [], self._settings
        names = [name for name in router_flags.MODEL_FLAGS if name in settings and name != SCORES]
        names = [name for name in names if not is_default(name, settings[name])]
        names += [SCORES] * (settings[SCORES] != self.balancer.score_function)
        names += [KIND, COEFFICIENT] * (router_flags.SEQUENCE_LOSS in router_flags.losses(settings))
        names += [BIAS] * (self.has_bias and not self.balancer.biased)
        inherited = [f"{name}={settings[name]}" for name in names if name not in (given or ())]
        if not (global_vars.get_args().moe_router_dtype or self._saved.get(DTYPE)):
            inherited.append(f"{DTYPE}=null (fp32 is faster and more exact)")
        if self._is_resolved and self._saved and inherited:
            lines.append(f"The routers go on as they were trained, with {', '.join(inherited)}.")
        if self._saved and (changes := saved_routing.differences(self._saved, vars(global_vars.get_args()))):
            lines.append(f"The routers differ from the checkpoint's: {', '.join(changes)}.")
        return lines

    def check(self, routers: list[Any]) -> None:
        """Once the model is built: refuse routers that have other settings than these."""
        if not self._is_resolved and self._settings[SCORES] == "softmax":
            # A script that reads this from its checkpoint would fail before it could make the callback.
            setattr(global_vars.get_args(), BIAS, False)
        for router in (router for router in routers if not router.is_hash_layer):
            parts = router.expert_bias is not None, router.qb_histogram is not None
            other = [k for k, value in self._settings.items() if plain(getattr(router.config, k)) != value]
            if other or parts != (self.has_bias, self.has_histogram):
                raise UserError(
                    f"The routers were not built for balancer '{self.balancer.name}' "
                    f"({', '.join(other or [BIAS])}). Build the model from Megatron's run config or "
                    "arguments, which the callback sets."
                )


def _set_by_script(values: Flags) -> Flags:
    """The flags that are not at Megatron's default, or that the command line names. The bias is ours."""
    options = {word.partition("=")[0] for word in sys.argv}
    names = {
        k for k, value in values.items() if not is_default(k, value) or f"--{k.replace('_', '-')}" in options
    }
    names |= {KIND, COEFFICIENT} if names & {KIND, COEFFICIENT} else set()
    return {name: value for name, value in values.items() if name in names and name != BIAS}


def _saved() -> tuple[Path | None, Flags]:
    """The checkpoint that the job loads and its router flags, or an earlier one's if it is damaged."""
    policy = global_vars.get_run_config().checkpoint
    for root in (Path(root) for root in (policy.load, policy.pretrained_checkpoint) if is_local(root)):
        candidates = find.newest_first(root)
        with contextlib.suppress(checksums.Damaged):
            candidates = [named, *candidates] if (named := find.pointed_at(root, policy.ckpt_step)) else []
        for checkpoint in candidates:
            if (saved := saved_routing.of_checkpoint(checkpoint)) is not None:
                return checkpoint, saved
        if candidates:
            break
    return None, {}


def _is_as_it_began(config: Config, source: Any, said: Flags) -> bool:
    """Whether the job resumes a run of ours, and the script's router flags have not changed."""
    save = global_vars.get_run_config().checkpoint.save
    if not is_local(save) or source.parent.resolve() != Path(save).resolve():
        return False
    folder = Path(config.run.dir or Path(save, "balancing"))
    info = RUN.read(folder) if (folder / RUN.file).exists() else {}
    return "tables" in info and info.get(_SCRIPTS, said) == said
