#!/usr/bin/env bash
# One run as one Slurm job, which requeues itself until the run has finished. submit.sh submits it:
#
#   sbatch [OPTIONS] train.sbatch [--check] LAUNCHER RANKS_PER_NODE RUN_DIR CONFIG [KEY=VALUE]...
#
# LAUNCHER is the path of scripts/torchrun.sh. With --check, the job runs `idbal check` once.
# IDBAL_CONTAINER, IDBAL_MOUNTS and IDBAL_ENV select a Pyxis container, its mounts and further variables.
#
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning goes to every process of the step. Only the launcher acts on SIGURG; SIGTERM would kill wandb.
#SBATCH --signal=URG@600
set -euo pipefail

command=train
if [[ $1 == --check ]]; then command=check && shift; fi
launcher=$1 ranks=$2 run=$3
shift 3
#: Jobs in a row that may end without a new checkpoint.
max_idle_jobs=3
#: Variables that tune a job. The others, such as PATH, must stay the image's.
tuning='^(NCCL|TORCH|PYTORCH|TORCHINDUCTOR|NVTE|NVSHMEM|UCX|FI|OFI|OMPI_MCA|GLOO|OMP|CUBLAS|CUDNN|TRITON'
tuning+='|TILELANG|FLA|WANDB|HF|IDBAL)_|^CUDA_(DEVICE|MODULE|LAUNCH|CACHE)_'

say() { echo "[$(date '+%F %T') job $SLURM_JOB_ID] $*" || true; }
fact() { scontrol show job "$SLURM_JOB_ID" | sed -n "s/^\(.* \)\?$1=\([^ ]*\).*/\2/p" | sed -n '1{/^(null)$/!p}'; }

saved_step() {
    local step
    step=$(cat "$run/checkpoints/latest_checkpointed_iteration.txt" 2>/dev/null) || true
    [[ $step =~ ^[0-9]+$ ]] && echo "$step" || echo 0
}

# The ranks say here why they failed: see megatron_patches/train/failure_notes.py.
notes=$run/slurm-$SLURM_JOB_ID/${SLURM_RESTART_COUNT:-0}
[[ $command == check ]] || export IDBAL_NOTES_DIR=$notes

step=(--nodes="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit=1 --cpu-bind=none --export=ALL)
[[ ${SLURM_CPUS_PER_TASK-} ]] && step+=(--cpus-per-task="$SLURM_CPUS_PER_TASK")
if [[ ${IDBAL_CONTAINER-} ]]; then
    step+=(--container-image="$IDBAL_CONTAINER" --container-mounts="$IDBAL_MOUNTS" --container-workdir="$PWD")
    # Pyxis prefers the image's value of every variable that is not named. A module's NCCL_HOME is the host's.
    names=$(compgen -e | grep -E "$tuning" | grep -Ev '_(VERSION|ROOT)$|^(NCCL|UCX|CUDNN|NVSHMEM)_HOME$' | paste -sd,)
    step+=(--container-env="$names${IDBAL_ENV:+,$IDBAL_ENV}")
fi
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=${hosts%%$'\n'*}:$((20000 + SLURM_JOB_ID % 10000))
step+=(bash "$launcher" --nodes "$SLURM_JOB_NUM_NODES" --ranks-per-node "$ranks" --head "$head")
step+=(--id "$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}" "$command" "$@" "run.dir=$run")

if [[ $command == check ]]; then
    say "Checking on $SLURM_JOB_NODELIST."
    exec srun "${step[@]}"
fi

# Sets `kind`, `node` and `cause` from the earliest note of the most telling kind.
read_cause() {
    local note first=""
    kind="" node="" cause="No rank has left a cause; see above."
    for note in "$notes"/{permanent,node,network}.*; do
        if [[ -s $note && (-z $first || (${note%.*} == "${first%.*}" && $note -ot $first)) ]]; then first=$note; fi
    done
    [[ $first ]] || return 0
    kind=${first##*/} && kind=${kind%%.*}
    node=$(head -n 1 "$first") cause=$(tail -n +2 "$first")
}

# A rank that is killed together with its monitor leaves its first messages in a file.
name_start_up_logs() {
    [[ -z $(find "$notes" -name 'start-up.*' -size +0) ]] || say "Ranks that had no log yet have written to $notes."
}

# Progress is a later checkpoint than this job has ever had: falling back to an earlier one is none.
is_getting_on() {
    local best=$first_step idle=0 state=${notes%/*}/progress
    [[ ! -s $state ]] || read -r best idle <"$state"
    ((best > first_step)) || best=$first_step
    if (($(saved_step) > best)); then best=$(saved_step) idle=0; else idle=$((idle + 1)); fi
    echo "$best $idle" >"$state" && ((idle < max_idle_jobs))
}

# Prints the nodes to keep off from now on, if `node` has now failed twice and the job can do without it.
nodes_to_exclude() {
    local excluded spare
    [[ $kind == node && $node ]] && echo "$node" >>"${notes%/*}/failed-nodes" || return 0
    (($(grep -cxF -- "$node" "${notes%/*}/failed-nodes") > 1)) || return 0
    excluded=$(fact ExcNodeList) && excluded=${excluded:+$excluded,}$node
    spare=$(sinfo --noheader --Node --responding --states=idle,alloc,mix,comp --partition="$(fact Partition)" \
        --format=%N | sort -u | grep -cvxFf <(scontrol show hostnames "$excluded")) || true
    if ((spare >= SLURM_JOB_NUM_NODES)) && [[ -z $(fact ReqNodeList)${SLURM_JOB_RESERVATION-} ]]; then
        echo "$excluded"
    else
        say "$node has failed again, but the job might never start without it." >&2
    fi
}

requeue() {
    local excluded
    if ! is_getting_on; then
        say "$max_idle_jobs jobs in a row saved no step; not requeued. $1"
        exit 1
    fi
    excluded=$(nodes_to_exclude) || true
    say "Stopped with step $(saved_step) saved and steps to go; requeueing${excluded:+ without $node}."
    trap '' TERM # a requeue ends this script, and Slurm changes the nodes only of a job that waits
    scontrol requeue "$SLURM_JOB_ID"
    [[ -z $excluded ]] || scontrol update "JobId=$SLURM_JOB_ID" "ExcNodeList=$excluded"
}

# This script only gets SIGTERM when Slurm is ending the job: scancel, or the end of its time or grace.
ended_by_slurm="" kind="" node=""
trap 'ended_by_slurm=yes' TERM

first_step=$(saved_step)
say "Starting on $SLURM_JOB_NODELIST, with step $first_step saved."
mkdir -p -- "$notes"
touch -- "$notes/may-requeue"
srun "${step[@]}" &
srun=$! status=0
[[ $ended_by_slurm ]] || wait "$srun" || status=$?

if [[ $ended_by_slurm ]]; then
    # It stays for the ranks to save. A requeue would undo a scancel, and must come before Slurm's SIGKILL.
    if [[ $(fact JobState) == TIMEOUT || $(fact Reason) == TimeLimit ]] && [[ -e $notes/may-requeue ]]; then
        say "The time limit has come before the job could save and stop. Raise --save-seconds."
        requeue "Ask for more time."
    fi
    status=0
    wait "$srun" || status=$?
    ((status > 0 && status != 127)) || status=0 # bash loses a status that arrives together with a signal
    name_start_up_logs
    say "Slurm ended the job, with step $(saved_step) saved."
    exit "$status"
elif ((status)); then
    read_cause
    name_start_up_logs
    say "Failed with status $status. $cause"
    # 2, 126 and 127 are the shell's: a wrong option, or a program that is missing.
    if [[ ! -e $notes/may-requeue || ($status =~ ^(2|126|127)$ && -z $kind) ]]; then
        say "Another job would fail in the same way; not requeued. The same command resumes the run."
        exit "$status"
    fi
    requeue "The same command resumes the run."
    exit "$status"
fi

rm -rf -- "$notes" || true # NFS keeps a file that a node has yet to close
if [[ -e $run/finished ]]; then
    rm -f -- "${notes%/*}/progress"
    rmdir --ignore-fail-on-non-empty -- "${notes%/*}"
    say "Finished at step $(saved_step)."
else
    requeue "Ask for more time."
fi
