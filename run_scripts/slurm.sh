#!/usr/bin/env bash
# Usage: sbatch slurm.sh --config NAME --data-path PATH
# Five minutes before its time is up, or when it is pre-empted, the job saves and is requeued.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
srun --kill-on-bad-exit=0 headrace train --resume --run-dir "runs/slurm-$SLURM_JOB_ID" "$@"
status=$?
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
