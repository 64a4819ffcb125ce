#!/usr/bin/env bash
# Trains one run for each seed, as a job array. Activate the virtualenv that has mtsac, and submit it:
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

# Slurm sends USR1 a minute before the time limit: the trainer saves and stops, and this script requeues the job.
# Slurm sends TERM at scancel and at pre-emption: the trainer saves and stops, and after pre-emption Slurm requeues.
trap 'requeue=1; kill -USR1 $trainer' USR1
trap 'kill -TERM $trainer' TERM
while kill -0 $trainer 2>/dev/null; do wait $trainer; done
wait $trainer
status=$?
# Name this array task in full: the SLURM_JOB_ID of the last one stands for the whole array.
if [[ $requeue && $status != 0 ]]; then scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"; fi
exit $status
