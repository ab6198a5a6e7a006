"""Prints the free bytes of each GPU, as JSON. It is a process of its own, so that the server never loads PyTorch."""

import json

import torch

if __name__ == "__main__":
    print(json.dumps([torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())]))
