#!/usr/bin/env bash
# Start this node's ranks under torchrun, so that SIGTERM saves a checkpoint however long that takes.
set -euo pipefail

usage() {
    cat <<'END'
Usage: torchrun.sh [OPTIONS] train CONFIG [KEY=VALUE]...
       torchrun.sh [OPTIONS] check CONFIG [KEY=VALUE]...
       torchrun.sh [OPTIONS] wrap [KEY=VALUE]... SCRIPT [SCRIPT ARGUMENTS]...

For several nodes, run the same command on each.

  --ranks-per-node N   default: one for each GPU, or 1 without nvidia-smi
  --nodes N            default: 1
  --head HOST[:PORT]   where the nodes meet: one of them (default port: 29400)
  --id NAME            tells jobs on the same head apart (default: idbal)

PYTHON names the interpreter (default: the checkout's .venv, or else python3).
END
}

fail() {
    echo "Error: $*" >&2
    exit 2
}

ranks=1 nodes=1 head="" id=idbal
if command -v nvidia-smi >/dev/null; then ranks=gpu; fi
while [[ ${1-} == -* ]]; do
    [[ $1 == --*=* ]] && set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
        -h | --help) usage && exit ;;
        --ranks-per-node) ranks=${2-} ;;
        --nodes) nodes=${2-} ;;
        --head) head=${2-} ;;
        --id) id=${2-} ;;
        *) fail "unknown option $1. See --help." ;;
    esac
    shift 2 || fail "$1 needs a value."
done
[[ ${1-} =~ ^(train|wrap|check)$ ]] || fail "expected 'train' or 'wrap' or 'check', got '${1-}'. See --help."
[[ $nodes =~ ^[1-9][0-9]*$ ]] || fail "--nodes must be a positive whole number, got '$nodes'."
[[ $ranks =~ ^([1-9][0-9]*|gpu)$ ]] || fail "--ranks-per-node must be a positive whole number, got '$ranks'."

if ((nodes == 1)); then
    meeting=(--standalone --local-addr=127.0.0.1)
else
    [[ $head ]] || fail "--nodes $nodes needs --head HOST, the same on every node."
    # Nodes that first have to fetch a container can start minutes apart.
    meeting=(--nnodes="$nodes" --rdzv-backend=c10d --rdzv-endpoint="$head" --rdzv-id="$id")
    meeting+=("--rdzv-conf=read_timeout=900,join_timeout=900")
fi

python=$(dirname "$(readlink -f "$0")")/../.venv/bin/python
[[ -x $python ]] || python=python3
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
command=("${PYTHON:-$python}" -m torch.distributed.run "${meeting[@]}" --nproc-per-node="$ranks")
if [[ $1 == check || ($1 == wrap && " $* " != *" --exit-signal-handler "*) ]]; then
    exec "${command[@]}" -m megatron_patches "$@" # these do not save on SIGTERM
fi

# torchrun kills its ranks 30 s after a SIGTERM, and Slurm signals every process of a step. So torchrun
# ignores SIGTERM, and this script passes it to the ranks. They ignore it too until they can save.
trap '' TERM
"${command[@]}" --signals-to-handle=SIGINT,SIGHUP,SIGQUIT -m megatron_patches "$@" &
torchrun=$!

rank_ids() { grep -ls "^PPid:.$torchrun$" /proc/[0-9]*/status | cut -d/ -f3; }

catches_sigterm() {
    local mask
    mask=$(awk '$1 == "SigCgt:" { print $2 }' "/proc/$1/status" 2>/dev/null) && ((0x0$mask & 1 << 14))
}

# One rank is enough: Megatron's ranks tell each other after each step.
ask_to_save() {
    local rank
    while kill -0 "$torchrun" 2>/dev/null; do
        for rank in $(rank_ids); do
            catches_sigterm "$rank" && kill -TERM "$rank" 2>/dev/null && return
        done
        sleep 0.5 || true
    done
}

# SIGURG is train.sbatch's warning of the time limit.
trap 'trap "" TERM URG; ask_to_save || true' TERM URG
# Ctrl-C reaches torchrun by itself, but a background process ignores it until torchrun has started ranks.
trap '[[ $(rank_ids) ]] || kill -KILL "$torchrun" 2>/dev/null || true' INT

# `wait` also returns when a signal arrives.
while kill -0 "$torchrun" 2>/dev/null; do wait "$torchrun" || true; done
status=0
wait "$torchrun" || status=$?

# A Python without the package leaves train.sbatch no note, and would be requeued like a node that has died.
finds_package='import importlib.util as i; exit(3 * (not all(map(i.find_spec, ["torch", "megatron_patches"]))))'
if ((status == 1)) && [[ ${IDBAL_NOTES_DIR-} ]]; then
    "${command[0]}" -c "$finds_package" || (($? != 3)) || rm -f -- "$IDBAL_NOTES_DIR/may-requeue"
fi
((status == 0)) || exit "$status"
