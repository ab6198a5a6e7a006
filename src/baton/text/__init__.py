"""Between text and tokens: prompts on the way in, replies on the way out."""
