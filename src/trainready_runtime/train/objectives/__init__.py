"""The training objectives: SFT, DPO and GRPO."""
