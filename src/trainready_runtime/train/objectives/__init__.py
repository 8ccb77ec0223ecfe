"""The training objectives: SFT, DPO, KTO, ORPO and GRPO."""
