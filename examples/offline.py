"""Generates inside a Python program, with prefill and decode on separate workers."""

import baton

QUESTIONS = ["What is the capital of France?", "What colour is the sky on a clear day?"]

with baton.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", prefill=1, decode=1) as llm:
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    for reply in llm.chat(conversations, temperature=0, max_tokens=30):
        print(reply.text)
