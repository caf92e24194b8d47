#!/usr/bin/env bash
# Prepare one corpus on many machines: a Slurm array tokenises it, and one more job joins the parts.
set -euo pipefail

usage() {
    cat <<'END'
Usage: prepare.sh [OPTIONS] INPUT... --out FOLDER [OPTIONS OF idbal prepare]

  --tasks N          jobs that share the corpus (default: 8)
  --cpus N           cores of each (default: 16)
  --memory SIZE      of each, as for sbatch (default: 1G a core, and 4G more)
  --time LIMIT       of each, as for sbatch (default: 4:00:00)
  --sbatch OPTION    pass this on, as in --sbatch=--partition=cpu
  --no-check         submit without running `idbal prepare --dry-run` first
  --dry-run          print the sbatch commands and submit nothing

Submitting the same command again goes on where the jobs stopped.
END
}

fail() {
    echo "Error: $*" >&2
    exit 2
}

here=$(dirname "$(readlink -f "$0")")
tasks=8 cpus=16 memory="" time=4:00:00 out="" check=yes dry_run="" extra=() arguments=()
while (($#)); do
    [[ $1 == --*=* ]] && set -- "${1%%=*}" "${1#*=}" "${@:2}"
    taken=2
    case $1 in
        -h | --help) usage && exit ;;
        --tasks) tasks=${2-} ;;
        --cpus) cpus=${2-} ;;
        --memory) memory=${2-} ;;
        --time) time=${2-} ;;
        --out) out=${2-} ;;
        --sbatch) extra+=("${2-}") ;;
        --no-check) check="" taken=1 ;;
        --dry-run) dry_run=yes taken=1 ;;
        --task) fail "each job gets its own --task. Give their number with --tasks." ;;
        - | /dev/stdin | /dev/fd/*) fail "jobs cannot read a pipe. Give files or URLs." ;;
        *) arguments+=("$1") taken=1 ;;
    esac
    shift "$taken" || fail "$1 needs a value."
done

[[ $out ]] || fail "--out is missing. See --help."
[[ $tasks =~ ^[1-9][0-9]*$ ]] || fail "--tasks takes a whole number from 1, got '$tasks'."
[[ $cpus =~ ^[1-9][0-9]*$ ]] || fail "--cpus takes a whole number from 1, got '$cpus'."
out=$(realpath -ms -- "${out/#\~\//$HOME/}")
[[ $out != *\\* ]] || fail "Slurm cannot write its log to a path with a backslash: $out"
# The last --workers wins, so the user's does.
arguments=(--out "$out" --workers "$cpus" "${arguments[@]}")

python=$here/../../.venv/bin/python
[[ -x $python ]] || python=python3
export PYTHON=${PYTHON:-$python}
[[ -z $check ]] || "$PYTHON" -m megatron_patches prepare --dry-run "${arguments[@]}"

logs=$out.logs
# Takes prepare.sbatch's first argument and more options of sbatch, and sets `job`.
submit() {
    local command=(
        sbatch --parsable --export=ALL --cpus-per-task="$cpus" --mem="${memory:-$((cpus + 4))G}" --time="$time"
        "${@:2}" "${extra[@]}" "$here/prepare.sbatch" "$1" "${arguments[@]}"
    )
    if [[ $dry_run ]]; then
        echo "${command[*]@Q}"
        job=ARRAY
    else
        mkdir -p -- "$logs"
        job=$("${command[@]}")
        job=${job%%;*}
    fi
}

submit "$tasks" --job-name=prepare --array="0-$((tasks - 1))" --output="${logs//%/%%}/%A_%a.out"
array=$job
submit join --job-name=prepare-join --dependency="afterok:$array" --kill-on-invalid-dep=yes \
    --output="${logs//%/%%}/%j.out"
[[ $dry_run ]] || echo "Array $array tokenises, and job $job then writes $out. Logs: $logs"
