#!/usr/bin/env bash
# One job of prepare.sh: a task of an array of N, or the join.
#
#   sbatch [OPTIONS] prepare.sbatch N|join [ARGUMENTS OF idbal prepare]...
#
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

task=()
[[ $1 == join ]] || task=(--task "$SLURM_ARRAY_TASK_ID/$1")
exec "${PYTHON:-python3}" -m megatron_patches prepare "${task[@]}" "${@:2}"
