#!/bin/bash
# Trains on two nodes, four hours at a time, until the run is done. With your environment active:
#
#   sbatch examples/slurm.sh OUT RUN.yaml [--spec SPEC.yaml] [key=value ...]
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu

out=$1
shift
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# A run that fails ends the script here, since it might fail again for ever. After a preemption or
# the loss of a node, Slurm queues the job again itself.
# The rendezvous is static: with c10d, a torchrun that has lost the first node waits for minutes.
srun --kill-on-bad-exit sh -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
    --nnodes 2 --nproc-per-node auto --master-addr "$first" --master-port 29500 \
    -m fn_parallel train "$@" out="$out" time_limit=3h50m

[ -e "$out/done" ] || scontrol requeue "$SLURM_JOB_ID"
