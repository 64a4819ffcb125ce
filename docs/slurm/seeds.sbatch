#!/usr/bin/env bash
# One run for each seed. With the environment that has mtsac active:
#   sbatch docs/slurm/seeds.sbatch CONFIG RUNS_DIR [--set KEY=VALUE]...
#SBATCH --job-name=mtsac
#SBATCH --array=0-4
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=30
#SBATCH --requeue
#SBATCH --signal=B:USR1@60
#SBATCH --open-mode=append
config=${1:?give a config} runs=${2:?give a folder for the runs}
shift 2

python -m mtsac.train --run-code --config "$config" --run-dir "$runs/seed-$SLURM_ARRAY_TASK_ID" \
    --set "seed=$SLURM_ARRAY_TASK_ID" "$@" &
trainer=$!

# USR1 comes a minute before the time limit. TERM comes with pre-emption, where Slurm requeues by itself, and scancel.
trap 'requeue=1; kill -USR1 $trainer' USR1
trap 'kill -TERM $trainer' TERM
while kill -0 $trainer 2>/dev/null; do wait $trainer; done
wait $trainer
status=$?
# The last task's SLURM_JOB_ID is the whole array's.
if [[ $requeue && $status != 0 ]]; then scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"; fi
exit $status
