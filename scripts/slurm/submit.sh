#!/usr/bin/env bash
# Submit a config to Slurm, once or for several balancers and seeds, as one wandb group.
set -euo pipefail

usage() {
    cat <<'END'
Usage: submit.sh [OPTIONS] CONFIG [KEY=VALUE]...

  --nodes N            default: 1
  --gpus-per-node N    default: 8; with 0, one CPU rank a node
  --time LIMIT         of one job, as for sbatch (default: 4:00:00); the run goes on in the next
  --save-seconds N     how long before the limit the job saves (default: 600)
  --balancers A,B,...  one run for each
  --seeds 1,2,...      one run for each, and for each balancer
  --group NAME         the wandb group (default: the config's name)
  --out FOLDER         the run's folder, or the parent of several (default: runs/GROUP); replaces run.dir
  --container IMAGE    run in this Pyxis container: a .sqsh file or a registry's image
  --mount PATH[:PATH]  also mount this in the container; the working folder and --out always are
  --share-nodes        do not ask for whole nodes
  --sbatch OPTION      pass this on, as in --sbatch=--partition=batch
  --no-check           submit without running `idbal plan` first
  --dry-run            print the sbatch commands and submit nothing

Submitting the same command again resumes its runs.
END
}

fail() {
    echo "Error: $*" >&2
    exit 2
}

require_number() {
    [[ $2 =~ ^(0|[1-9][0-9]*)$ && $2 -ge $3 ]] || fail "$1 takes whole numbers from $3, got '$2'."
}

scripts=$(dirname "$(dirname "$(readlink -f "$0")")")
nodes=1 gpus=8 time=4:00:00 save_seconds=600 group="" out="" container="" check=yes dry_run=""
balancers=() seeds=() mounts=() extra=() words=() whole_nodes=(--exclusive --mem=0)
while (($#)); do
    [[ $1 == --*=* ]] && set -- "${1%%=*}" "${1#*=}" "${@:2}"
    taken=2
    case $1 in
        -h | --help) usage && exit ;;
        --nodes) nodes=${2-} ;;
        --gpus-per-node) gpus=${2-} ;;
        --time) time=${2-} ;;
        --save-seconds) save_seconds=${2-} ;;
        --balancers) IFS=', ' read -ra balancers <<<"${2-}" ;;
        --seeds) IFS=', ' read -ra seeds <<<"${2-}" ;;
        --group) group=${2-} ;;
        --out) out=${2-} ;;
        --container) container=${2-} ;;
        --mount) mounts+=("${2-}") ;;
        --sbatch) extra+=("${2-}") ;;
        --share-nodes) whole_nodes=() taken=1 ;;
        --no-check) check="" taken=1 ;;
        --dry-run) dry_run=yes taken=1 ;;
        -*) fail "unknown option $1. Pass one of sbatch's as --sbatch=OPTION, or see --help." ;;
        run.dir=*) out=${1#*=} taken=1 ;;
        wandb.group=*) group=${1#*=} taken=1 ;;
        *) words+=("$1") taken=1 ;;
    esac
    shift "$taken" || fail "$1 needs a value."
done

((${#words[@]})) || fail "no config is given. See --help."
config=${words[0]} overrides=("${words[@]:1}")
require_number --nodes "$nodes" 1
require_number --gpus-per-node "$gpus" 0
require_number --save-seconds "$save_seconds" 1
for seed in "${seeds[@]}"; do require_number --seeds "$seed" 1; done
for balancer in "${balancers[@]}"; do
    [[ $balancer =~ ^[[:alnum:]_-]+$ ]] || fail "--balancers takes names such as id,sign, got '$balancer'."
done
repeated=$(printf '%s\n' "${balancers[@]}" "${seeds[@]}" | sort | uniq -d)
[[ -z $repeated ]] || fail "'$repeated' is listed twice."
for override in "${overrides[@]}"; do
    case ${override%%=*} in
        balancer | balancer.name) ((${#balancers[@]} == 0)) || fail "$override contradicts --balancers." ;;
        megatron.seed) ((${#seeds[@]} == 0)) || fail "$override contradicts --seeds." ;;
    esac
done

# A warning that is due before the ranks have started reaches nobody, and the job would not save.
if [[ $time =~ ^([0-9]+)(:[0-9]+)?$ ]]; then
    minutes=$((10#${BASH_REMATCH[1]}))
elif [[ $time =~ ^([0-9]+):([0-9]+):[0-9]+$ ]]; then
    minutes=$((10#${BASH_REMATCH[1]} * 60 + 10#${BASH_REMATCH[2]}))
fi
if ((${minutes:-0} && ${minutes:-0} * 60 < save_seconds + 60)); then
    fail "--time $time must be a minute longer than --save-seconds $save_seconds."
fi

name=$(basename -- "$config")
group=${group:-${name%.y*ml}}
out=${out:-runs/$group}
out=$(realpath -ms -- "${out/#\~\//$HOME/}")
[[ $out != *\\* ]] || fail "Slurm cannot write its log to a path with a backslash: $out"

python=$scripts/../.venv/bin/python
[[ -x $python ]] || python=python3
python=${PYTHON:-$python}
export PYTHON=$python IDBAL_CONTAINER=$container IDBAL_MOUNTS=""
if [[ $container ]]; then
    [[ -e $container ]] && IDBAL_CONTAINER=$(realpath -- "$container")
    PYTHON=python
    for path in "$PWD" "$out" "$scripts"; do
        [[ $path != *[,:]* ]] || fail "Pyxis cannot mount a path with a comma or a colon: $path"
        IDBAL_MOUNTS+=${IDBAL_MOUNTS:+,}$path:$path
    done
    for mount in "${mounts[@]}"; do
        [[ $mount == *:* ]] || mount=$(realpath -s -- "$mount"):$(realpath -s -- "$mount")
        IDBAL_MOUNTS+=,$mount
    done
fi

ranks=$((gpus ? gpus : 1))
if [[ $check ]]; then
    "$python" -c 'import megatron_patches.cli' 2>/dev/null ||
        fail "$python cannot import id-balancing to check the config. Run 'make install', or add --no-check."
    for balancer in "${balancers[@]:-}"; do
        "$python" -m megatron_patches plan "$config" "${overrides[@]}" ${balancer:+"balancer=$balancer"} \
            --gpus $((nodes * ranks))
    done
fi

options=(--parsable --export=ALL --nodes="$nodes" --time="$time" --signal="URG@$save_seconds")
((gpus)) && options+=(--gpus-per-node="$gpus")
for balancer in "${balancers[@]:-}"; do
    for seed in "${seeds[@]:-}"; do
        variant=$balancer${balancer:+${seed:+-}}${seed:+seed$seed}
        run=$out${variant:+/$variant}
        command=(
            sbatch "${options[@]}" "${whole_nodes[@]}" --job-name="$group${variant:+-$variant}"
            --output="${run//%/%%}/slurm-%j.out" "${extra[@]}"
            "$scripts/slurm/train.sbatch" "$scripts/torchrun.sh" "$ranks" "$run" "$config" "${overrides[@]}"
            ${balancer:+"balancer=$balancer"} ${seed:+"megatron.seed=$seed"} "wandb.group=$group"
        )
        if [[ $dry_run ]]; then
            echo "${command[*]@Q}"
            continue
        fi
        mkdir -p -- "$run"
        job=$("${command[@]}")
        echo "Job ${job%%;*}: $run"
    done
done
