"""What a job tells its run folder, so that the folder can tell it from another run."""

from megatron_patches.data import checks
from megatron_patches.megatron_args import batches
from megatron_patches.megatron_args.identity import RunIdentity
from megatron_patches.train import splits, start
from megatron_patches.train.job import Job


def identity_of(job: Job) -> RunIdentity:
    identity = RunIdentity(job.config, job.args, job.data.fingerprint, job.resolved_flags())
    identity.layout["megatron.train_iters"] = batches.total_steps(vars(job.args))
    identity.settings["tokenizer"] = job.data.tokenizer and job.data.tokenizer["sha256"][:16]
    identity.settings["started_from"] = start.origin(job.resolved_flags(), job.config.run.dir)
    return identity


def fingerprints(job: Job) -> dict[str, str]:
    """For each data set, what tells its content; its name if it is not on this machine."""
    config = job.run_config.data.dataset
    names = {prefix: prefix for prefix in splits.prefixes(config)}
    return names | checks.fingerprints(splits.local_prefixes(config))


def content(job: Job, fingerprints: dict[str, str]) -> list[str]:
    """The training data's weights and fingerprints."""
    prefixes, weights = splits.blends(job.run_config.data.dataset)[0] or ([], None)
    return [*map(str, weights or ()), *(fingerprints[prefix] for prefix in prefixes)]
