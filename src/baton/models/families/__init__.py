"""One file per family. `known.py` lists them."""
