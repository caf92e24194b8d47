#!/usr/bin/env bash
# One run as one Slurm job, which requeues itself until the run has finished. submit.sh submits it:
#
#   sbatch [OPTIONS] train.sbatch LAUNCHER RANKS_PER_NODE RUN_DIR CONFIG [KEY=VALUE]...
#
# LAUNCHER is the path of scripts/torchrun.sh. IDBAL_CONTAINER and IDBAL_MOUNTS select a Pyxis container.
#
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning goes to every process of the step. Only the launcher acts on SIGURG; SIGTERM would kill wandb.
#SBATCH --signal=URG@600
set -euo pipefail

launcher=$1 ranks=$2 run=$3
shift 3
#: Jobs in a row that may stop without a new checkpoint, such as those preempted while they start.
max_idle_jobs=3

say() { echo "[$(date '+%F %T') job $SLURM_JOB_ID] $*"; }
saved_step() { cat "$run/checkpoints/latest_checkpointed_iteration.txt" 2>/dev/null || echo 0; }

step=(--nodes="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit=1 --cpu-bind=none --export=ALL)
[[ ${SLURM_CPUS_PER_TASK-} ]] && step+=(--cpus-per-task="$SLURM_CPUS_PER_TASK")
if [[ ${IDBAL_CONTAINER-} ]]; then
    step+=(--container-image="$IDBAL_CONTAINER" --container-mounts="$IDBAL_MOUNTS" --container-workdir="$PWD")
fi
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=${hosts%%$'\n'*}:$((20000 + SLURM_JOB_ID % 10000))

# This script only gets SIGTERM when Slurm is ending the job: scancel, or the end of its time or grace.
# It stays for the ranks to save, and must not requeue, which would undo a scancel.
ended_by_slurm=""
trap 'ended_by_slurm=yes' TERM

first_step=$(saved_step)
say "Starting on $SLURM_JOB_NODELIST, with step $first_step saved."
status=0
srun "${step[@]}" bash "$launcher" --nodes "$SLURM_JOB_NUM_NODES" --ranks-per-node "$ranks" --head "$head" \
    --id "$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}" train "$@" "run.dir=$run" || status=$?

if [[ $ended_by_slurm ]]; then
    say "Slurm ended the job, with step $(saved_step) saved."
    exit "$status"
elif ((status)); then
    say "Failed with status $status; not requeued. The same command resumes the run."
    exit "$status"
elif [[ -e $run/finished ]]; then
    say "Finished at step $(saved_step)."
    exit 0
fi

idle_jobs=$run/slurm-$SLURM_JOB_ID.idle
if [[ $(saved_step) != "$first_step" ]]; then
    rm -f "$idle_jobs"
elif echo >>"$idle_jobs" && (($(wc -l <"$idle_jobs") >= max_idle_jobs)); then
    say "$max_idle_jobs jobs in a row saved no step; not requeued. Ask for more time."
    exit 1
fi
say "Stopped with step $(saved_step) saved and steps to go; requeueing."
scontrol requeue "$SLURM_JOB_ID"
