"""llama.cpp's format: one file, or a few parts, with the config, tokenizer and tensors inside."""
