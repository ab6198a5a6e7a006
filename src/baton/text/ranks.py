"""Kimi's tokenizer, which is published as tiktoken's ranks and Python code. Baton runs no code of a model's."""

import base64
import json
from pathlib import Path

RANKS_FILE = "tiktoken.model"
# This many ids follow the ranks, named or not.
_ADDED_TOKENS = 256
_UPPER, _LOWER = (rf"[{kinds}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for kinds in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORDS = "|".join(
    rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
)
_PIECE = rf"\p{{Han}}+|{_WORDS}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def convert_ranks(folder: Path) -> None:
    """Rewrites a folder that has them into one with a plain `tokenizer.json`."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    if config.get("tokenizer_class") != "TikTokenTokenizer":
        raise ValueError(f"{RANKS_FILE} is read only as Kimi's, so this model needs a tokenizer.json")
    lines = map(bytes.split, filter(None, (folder / RANKS_FILE).read_bytes().splitlines()))
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    names = {int(token): added["content"] for token, added in config.get("added_tokens_decoder", {}).items()}
    added = [names.get(token, f"<|reserved_token_{token}|>") for token in range(len(ranks), len(ranks) + _ADDED_TOKENS)]

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            """Its own needs the tiktoken package."""
            return ranks

    converter = Converter(pattern=_PIECE, extra_special_tokens=added)  # type: ignore[no-untyped-call]
    converter.converted().save(str(folder / "tokenizer.json"))
    config.pop("auto_map", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    # It names the same code.
    (folder / "config.json").unlink(missing_ok=True)
