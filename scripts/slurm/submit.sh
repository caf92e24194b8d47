#!/usr/bin/env bash
# Submit a config to Slurm, once or for several balancers and seeds, as one wandb group.
set -euo pipefail

usage() {
    cat <<'END'
Usage: submit.sh [OPTIONS] CONFIG [KEY=VALUE]...

CONFIG is a YAML file, a preset, or a run's folder or its config.yaml, which goes on in that folder.

  --check              run `idbal check` once on these nodes, and not the training
  --timeout SECONDS    with --check: how long one step, save or load may take (default: 300)
  --scratch FOLDER     with --check: where it saves for a while (default: beside --out)
  --nodes N            default: 1
  --gpus-per-node N    default: 8; with 0, one CPU rank a node
  --time LIMIT         of one job, as for sbatch (default: 4:00:00, or 20 with --check)
  --save-seconds N     how long before the limit the job saves (default: 600)
  --balancers A,B,...  one run for each
  --seeds 1,2,...      one run for each, and for each balancer
  --group NAME         the wandb group (default: the config's name)
  --out FOLDER         the run's folder, or the parent of several (default: runs/GROUP); replaces run.dir
  --container IMAGE    run in this Pyxis container: a .sqsh file or a registry's image
  --mount PATH[:PATH]  also mount this in the container; the working folder and --out always are
  --env NAME           let this variable beat the image's; NCCL_*, TORCH_* and the like always do
  --share-nodes        ask for 8 CPUs and 96G of memory for each GPU, and not for whole nodes
  --sbatch OPTION      pass this on, as in --sbatch=--partition=batch
  --no-check           submit without `idbal plan`, and without looking for the image and other paths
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
nodes=1 gpus=8 time="" save_seconds=600 group="" out="" container="" dry_run=""
plans=yes runs_check="" timeout="" scratch="" shares_nodes=""
balancers=() seeds=() mounts=() variables="" extra=() words=()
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
        --env) variables+=${variables:+,}${2-} ;;
        --share-nodes) shares_nodes=yes taken=1 ;;
        --check) runs_check=yes taken=1 ;;
        --timeout) timeout=${2-} ;;
        --scratch) scratch=${2-} ;;
        --no-check) plans="" taken=1 ;;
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
[[ $runs_check || -z $timeout$scratch ]] || fail "--timeout and --scratch need --check. A job's limit is --time."
[[ -z $timeout ]] || require_number --timeout "$timeout" 1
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

[[ $variables =~ ^([[:alpha:]_][[:alnum:]_]*(,|$))*$ ]] || fail "--env takes a variable's name, got '$variables'."
[[ $container || -z $variables ]] || fail "--env needs --container. Without one, the job has all your variables."

[[ $time ]] || { [[ $runs_check ]] && time=20 || time=4:00:00; }
# A warning that is due before the ranks have started reaches nobody, and the job would not save.
if [[ $time =~ ^([0-9]+)(:[0-9]+)?$ ]]; then
    minutes=$((10#${BASH_REMATCH[1]}))
elif [[ $time =~ ^([0-9]+):([0-9]+):[0-9]+$ ]]; then
    minutes=$((10#${BASH_REMATCH[1]} * 60 + 10#${BASH_REMATCH[2]}))
fi
if [[ -z $runs_check ]] && ((${minutes:-0} && ${minutes:-0} * 60 < save_seconds + 60)); then
    fail "--time $time must be a minute longer than --save-seconds $save_seconds."
fi

absolute() { realpath -ms -- "${1/#\~\//$HOME/}"; }

[[ -z $scratch ]] || scratch=$(absolute "$scratch")
[[ -z $scratch || -z $plans || -d $scratch ]] || fail "--scratch $scratch is not a folder."

# As for `idbal train`, a file or a preset of the same name goes before a run's folder.
folder=$(absolute "$config") own_run=""
if [[ $folder == */config.yaml ]]; then
    folder=${folder%/*}
elif [[ -f $folder.yaml ]] || find "$scripts/../configs" -name '*.yaml' -printf '%f\n' | grep -xF -- "$config.yaml" >/dev/null; then
    folder=""
fi
[[ $folder && -f $folder/run.json && -f $folder/config.yaml ]] && own_run=$folder
if [[ $own_run && -z $out ]] && ((${#balancers[@]} + ${#seeds[@]})); then
    fail "$own_run is one run, and cannot hold several. Add --out FOLDER."
fi

name=$(basename -- "${own_run:-$config}")
[[ $own_run ]] || group=${group:-${name%.y*ml}} # a run keeps its own group
name=${group:-$name}
out=$(absolute "${out:-${own_run:-runs/$group}}")
[[ $out != *\\* ]] || fail "Slurm cannot write its log to a path with a backslash: $out"
[[ -z $runs_check || $PWD != *\\* ]] || fail "Slurm cannot write its log to a path with a backslash: $PWD"

python=$scripts/../.venv/bin/python
[[ -x $python ]] || python=python3
python=${PYTHON:-$python}
export PYTHON=$python IDBAL_CONTAINER=$container IDBAL_MOUNTS="" IDBAL_ENV=$variables
if [[ $container ]]; then
    PYTHON=python
    if [[ -f $(absolute "$container") ]]; then
        IDBAL_CONTAINER=$(realpath -- "$(absolute "$container")")
    elif [[ $plans && ($container == [/.~]* || $container =~ \.(sqsh|squashfs)$) ]]; then
        fail "the image $container is not a file. Give --container the file that 'enroot import' wrote," \
            "or add --no-check if only the nodes have it."
    fi
    written=$out
    if [[ $runs_check ]]; then # it makes no run folder, and works beside it
        written=$(dirname -- "$out")
        until [[ -d $written ]]; do written=$(dirname -- "$written"); done
        [[ $written != / ]] || fail "the check writes beside $out. Make that folder's parent, or change --out."
    fi
    for path in "$PWD" "$written" "$scripts" ${own_run:+"$own_run"} ${scratch:+"$scratch"}; do
        [[ $path != *[,:]* ]] || fail "Pyxis cannot mount a path with a comma or a colon: $path"
        IDBAL_MOUNTS+=${IDBAL_MOUNTS:+,}$path:$path
    done
    for list in "${mounts[@]}"; do
        IFS=, read -ra entries <<<"$list"
        for mount in "${entries[@]}"; do
            source=${mount%%:*}
            [[ $mount =~ ^(tmpfs|umount): ]] || source=$(absolute "${source:-.}")
            [[ $mount == *:* ]] && target=${mount#*:} || target=$source
            [[ $target == [/.]* ]] || fail "--mount $mount needs an absolute path after the colon."
            [[ -z $plans || $source != /* || -e $source ]] ||
                fail "--mount $mount: $source does not exist. Correct it, or add --no-check if only the nodes have it."
            IDBAL_MOUNTS+=,$source:$target
        done
    done
fi

# Calls "$@" for each run, with `variant`, `run` and that run's own `settings` set.
for_each_run() {
    local balancer seed
    for balancer in "${balancers[@]:-}"; do
        for seed in "${seeds[@]:-}"; do
            variant=$balancer${balancer:+${seed:+-}}${seed:+seed$seed}
            run=$out${variant:+/$variant}
            settings=("${overrides[@]}" ${balancer:+"balancer=$balancer"} ${seed:+"megatron.seed=$seed"})
            settings+=(${group:+"wandb.group=$group"})
            "$@"
        done
    done
}

plan() {
    local moved host_paths=()
    moved=$("$python" - "$IDBAL_MOUNTS" "$PWD" "$run" "$config" "${settings[@]}" <"$scripts/slurm/paths.py")
    [[ -z $moved ]] || mapfile -t host_paths <<<"$moved"
    "$python" -m megatron_patches plan "$config" "${settings[@]}" "${host_paths[@]}" "run.dir=$run" \
        --ready ${container:+--image "$IDBAL_CONTAINER"} --gpus $((nodes * ranks))
}

submit() {
    local job status=0 title=$name${variant:+-$variant} log
    local command=(sbatch "${options[@]}")
    if [[ $runs_check ]]; then
        title=check-${title//[\/\\]/-} log=$PWD/$title-
        command+=(--job-name="$title" --output="${log//%/%%}%j.out" "${extra[@]}" --no-requeue)
    else
        command+=(--job-name="$title" --output="${run//%/%%}/slurm-%j.out" "${extra[@]}")
    fi
    command+=("$scripts/slurm/train.sbatch" ${runs_check:+--check} "$scripts/torchrun.sh" "$ranks" "$run")
    command+=("$config" ${timeout:+"--timeout=$timeout"} ${scratch:+"--scratch=$scratch"} "${settings[@]}")
    if [[ $dry_run ]]; then
        echo "${command[*]@Q}"
        return
    fi
    [[ $runs_check ]] || mkdir -p -- "$run"
    job=$("${command[@]}") || status=$? # with --sbatch=--wait, the job's own
    job=${job%%;*}
    [[ $runs_check ]] && log+=$job.out || log=$run
    [[ -z $job ]] || echo "Job $job: $log"
    return "$status"
}

ranks=$((gpus ? gpus : 1))
if [[ $plans ]]; then
    "$python" -c 'import megatron_patches.cli' 2>/dev/null ||
        fail "$python cannot import id-balancing to check the config. Run 'make install', or add --no-check."
    for_each_run plan
fi

options=(--parsable --export=ALL --nodes="$nodes" --time="$time" --signal="URG@$save_seconds")
((gpus)) && options+=(--gpus-per-node="$gpus")
if [[ $shares_nodes ]]; then
    # A rank has loader workers and NCCL's threads, and a save passes its state through host memory.
    # sbatch refuses two ways of asking for one thing, so the user's way replaces ours.
    theirs=" ${extra[*]}"
    [[ $theirs =~ \ (-c|--cpus-per-) ]] || options+=(--cpus-per-task=$((gpus ? 8 * gpus : 2)))
    [[ $theirs =~ \ --mem(=|\ |-per-) || ${!SBATCH_MEM_PER_*} ]] || options+=(--mem=$((gpus ? 96 * gpus : 8))G)
else
    options+=(--exclusive --mem=0)
fi
for_each_run submit
