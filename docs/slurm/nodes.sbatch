#!/usr/bin/env bash
# Trains one run on several nodes. The first node has the trainer and its evaluators, and every other node has a
# collector on each CPU. All nodes must see RUN_DIR. Activate the virtualenv that has mtsac, and submit it:
#   sbatch docs/slurm/nodes.sbatch CONFIG RUN_DIR [--set KEY=VALUE]...
# For A3C, set the environment variable WORKER=gradients.
#SBATCH --job-name=mtsac
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=4
#SBATCH --mem-per-cpu=2G
#SBATCH --time=120
#SBATCH --requeue
#SBATCH --signal=B:USR1@60
#SBATCH --open-mode=append
config=${1:?give a config} run=${2:?give a run folder}
shift 2
others=$((SLURM_JOB_NUM_NODES - 1))
((others > 0)) || { echo "this script needs two nodes or more; for one, use seeds.sbatch" >&2; exit 2; }

python -m mtsac.train --run-code --config "$config" --run-dir "$run" \
    --set workers.bind=0.0.0.0 --set workers.collectors=0 "$@" &
trainer=$!
# Each collector is its own job step, and is restarted if it fails. So one crash does not end the other collectors.
for ((index = 0; index < others * SLURM_NTASKS_PER_NODE; index++)); do
    until srun --relative=$((1 + index % others)) --nodes=1 --ntasks=1 --ntasks-per-node=1 --exact \
        python -m "collectors.${WORKER:-collect}" --connect "$run" --quiet; do sleep 10; done &
done

# Slurm sends USR1 a minute before the time limit: the trainer saves and stops, and this script requeues the job.
# Slurm sends TERM at scancel and at pre-emption: the trainer saves and stops, and after pre-emption Slurm requeues.
trap 'requeue=1; kill -USR1 $trainer' USR1
trap 'kill -TERM $trainer' TERM
while kill -0 $trainer 2>/dev/null; do wait $trainer; done
wait $trainer
status=$?
kill $(jobs -p) 2>/dev/null
if [[ $requeue && $status != 0 ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
