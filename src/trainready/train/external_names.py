"""The option names of TRL, transformers, PEFT and Unsloth, and what to tell a user who passes one.

They are explained and not accepted, because their meanings differ slightly from ours.
"""

# Our option, and the names under which other trainers have it.
_RENAMED = {
    "add_tokens": ["additional_special_tokens", "new_tokens", "special_tokens"],
    "alpha": ["lora_alpha"],
    "beta": ["kto_beta", "orpo_alpha", "orpo_beta", "pref_beta"],
    "chat_template": ["chat_template_path"],
    "data": ["data_dir", "data_files", "dataset", "dataset_name", "datasets", "train_dataset", "train_file"],
    "data_weights": ["dataset_mixer", "interleave_probs", "probabilities"],
    "dropout": ["lora_dropout"],
    "epochs": ["num_epochs", "num_train_epochs"],
    "generations": ["num_generations"],
    "image_size": ["image_resolution", "max_image_size"],
    "max_length": ["max_seq_length"],
    "max_new_tokens": ["max_completion_length"],
    "model": ["base_model", "model_name", "model_name_or_path"],
    "optimizer": ["optim"],
    "output": ["o", "output_dir"],
    "precision": ["bf16", "dtype", "fp16", "torch_dtype"],
    "processes": ["nproc_per_node", "num_processes"],
    "rank": ["lora_r", "lora_rank", "r"],
    "recompute": ["activation_checkpointing", "gradient_checkpointing", "use_gradient_checkpointing"],
    "resume": ["resume_from_checkpoint"],
    "reward": ["reward_funcs"],
    "rslora": ["use_rslora"],
    "save_every": ["save_steps", "save_strategy"],
    "schedule": ["lr_scheduler_type"],
    "seed": ["data_seed", "random_state"],
    "split": ["dataset_train_split"],
    "subset": ["dataset_config"],
    "targets": ["lora_target_modules", "target_modules"],
    "template_option": ["chat_template_kwargs"],
    "validate_every": ["eval_steps"],
    "validation": ["test_split_size"],
    "validation_data": ["eval_dataset"],
    "vllm": ["use_vllm"],
    "warmup": ["warmup_ratio", "warmup_steps"],
}
RENAMED = {external: ours for ours, names in _RENAMED.items() for external in names}

# What to do instead, and the names for which changing the spelling would not be enough.
_ADVICE = {
    "use `--batch-size`, the effective batch size: the per-device batch size, times the gradient "
    "accumulation steps, times the number of GPUs": [
        "gradient_accumulation_steps",
        "per_device_train_batch_size",
    ],
    "use `--method qlora`, or `--four-bit` with dpo, kto, orpo and grpo": ["load_in_4bit"],
    "use `--undesirable-weight`, which is relative to a desirable row; by default the labels are balanced": [
        "desirable_weight"
    ],
    "use `--add-tokens`, which resizes the embedding and trains the new rows": [
        "resize_token_embeddings",
        "resize_vocab",
        "trainable_token_indices",
    ],
    "use `--image-size`, which bounds the longer side of an image, and not its area": [
        "image_max_pixels",
        "max_pixels",
    ],
    "use `--train-vision` to train the vision tower and the projector; by default they are frozen": [
        "finetune_vision_layers",
        "freeze_multi_modal_projector",
        "freeze_vision_tower",
    ],
    "leave it out: the paths of images are relative to the data file": ["image_folder", "media_dir"],
    "use `--method full`": ["full_finetuning"],
    "use `--columns text=NAME`": ["dataset_text_field"],
    "use `--parallel fsdp` to shard the model over several GPUs": ["deepspeed", "fsdp"],
    "use `--validation 5%` or `--validation-data FILE` to turn validation on": ["do_eval", "eval_strategy"],
    "after training, run `trainready export DIR --push-to-hub OWNER/NAME`": ["hub_model_id", "push_to_hub"],
    "leave it out: LoRA is the default, and `--method full` turns it off": ["use_peft"],
    "leave it out: the fast path always packs the rows of a step": ["packing", "padding_free"],
    "leave it out: only the assistant's turns or the completions are trained": [
        "assistant_only_loss",
        "completion_only_loss",
    ],
    "leave it out: offloading is automatic, and `--max-memory` sets a VRAM limit": ["activation_offloading"],
    "leave it out: the kernels are chosen automatically": ["attn_implementation", "use_liger_kernel"],
    "leave it out: micro-batches are sized automatically": [
        "auto_find_batch_size",
        "per_device_eval_batch_size",
    ],
    "leave it out: every step is logged": ["logging_steps", "logging_strategy"],
    "leave it out: a run keeps its last two checkpoints, and only the last once it has finished": [
        "save_total_limit"
    ],
    "trainready does not support this option": [
        "load_in_8bit",
        "lora_modules_to_save",
        "modules_to_save",
        "num_iterations",
        "reward_weights",
        "use_dora",
    ],
}
ADVICE = {external: advice for advice, names in _ADVICE.items() for external in names}
