#!/bin/bash
# sbatch scripts/slurm.sh CONFIG [section.key=value ...], with fstep on the PATH.
# The job saves before its time is up, and requeues itself until the run is finished.
#
#SBATCH --job-name=fstep
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The seconds after the @ must cover a step, an evaluation and two saves.
#SBATCH --signal=USR1@600

export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}

cancelled=
trap 'cancelled=yes' TERM  # scancel stops the ranks as the warning does, but signals this shell too

# Each rank is a task of its own, so that it gets Slurm's signals and srun gets its status. torchrun would hide the
# status, and kill the ranks 30 seconds after a signal. --wait ends the job if one rank has gone and the rest hang.
# Slurm 22.05 to 23.02 does not pass --cpus-per-task on to srun.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 --wait=120 bash -c '
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS
    export LOCAL_RANK=$SLURM_LOCALID LOCAL_WORLD_SIZE=${SLURM_NTASKS_PER_NODE:-1}
    exec fstep train "$@"' fstep "$@"
status=$?

# 75: it saved and stopped. Death by USR1: the warning came while it loaded or exported, with nothing to save.
if [[ -z $cancelled ]] && ((status == 75 || status == 128 + $(kill -l USR1))); then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
