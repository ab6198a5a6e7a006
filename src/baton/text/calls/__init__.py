"""A file for each format of tool call: how it is recognised, read and enforced. `known.py` lists them."""
