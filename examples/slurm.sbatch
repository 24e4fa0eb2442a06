#!/bin/bash
# GRPO on two machines of eight GPUs: sbatch examples/slurm.sbatch [more of the command's flags]
#SBATCH --job-name=burnish
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# SIGTERM five minutes before the time limit makes the run save a checkpoint. Submit this script again to resume.
#SBATCH --signal=TERM@300

# Each task is a rank. The rendezvous is on the job's first node, at a port derived from the job id.
srun --kill-on-bad-exit burnish grpo --config gsm8k_grpo \
  --fsdp hybrid_shard --save_steps 50 --save_total_limit 2 --resume_from_checkpoint true "$@"
