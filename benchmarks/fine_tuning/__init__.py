"""Fine-tuning a language model with LoRA, against TRL and a plain loop."""
