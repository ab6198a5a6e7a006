"""Random LoRA adapters, as peft saves them."""

import warnings

import peft
import torch

from support.checkpoints import load_reference


def write_adapter(base, folder, seed=0, **settings):
    """Returns the adapted model. The values are not those of bf16, so Baton's rounding of them counts too."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False} | settings
    )
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(load_reference(base), config)
        model.save_pretrained(folder)
    return model.eval()
