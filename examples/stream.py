"""Streams a reply with the `openai` package. usage: stream.py [URL]"""

import sys

import openai

client = openai.OpenAI(base_url=f"{(sys.argv[1:] or ['http://127.0.0.1:8000'])[0]}/v1", api_key="unused")
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "What is the capital of France?"}]
for chunk in client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=30, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
