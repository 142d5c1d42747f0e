#!/bin/bash
# Trains a job on several nodes, and goes back into the queue when its time is nearly up:
#
#   sbatch examples/slurm.sbatch job.yaml [KEY=VALUE ...]
#
# Add your own --partition and --account, here or on the command line.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
# The run is told to stop 10 minutes before the limit. That must be enough for one step and one save.
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Some clusters kill the other tasks once one has exited with 75, which would change srun's status.
srun --kill-on-bad-exit=0 tuner train "$@" trainer.nnodes="$SLURM_JOB_NUM_NODES"
status=$?

# 75 means that a signal stopped the run, and that it saved. The same command then resumes it.
if [ "$status" = 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
