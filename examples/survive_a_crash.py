"""Kills a worker in the middle of a reply, which still comes out the same to the last bit."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import baton

params = baton.SamplingParams(max_tokens=40, temperature=0.8, seed=1, logprobs=0, ignore_eos=True)
with baton.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", prefill=1, decode=1) as llm, ThreadPoolExecutor() as pool:
    running = pool.submit(llm.generate, "Once upon a time in Paris,", params)
    while (decoder := llm.status()["workers"][1])["counters"]["generated_tokens"] < 5:
        time.sleep(0.005)
    os.kill(decoder["pid"], signal.SIGKILL)
    (disturbed,), (calm,) = running.result(), llm.generate("Once upon a time in Paris,", params)
    print(disturbed.text)
    print("identical:", (disturbed.token_ids, disturbed.logprobs) == (calm.token_ids, calm.logprobs))
