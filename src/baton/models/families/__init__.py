"""One file per family. `models/loader.py` lists them."""
