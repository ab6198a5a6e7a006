"""How text is cut into words before their bytes are merged. A GGUF file gives only a name for it."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class Splitting(NamedTuple):
    # Each cuts the pieces that the one before it left.
    patterns: tuple[str, ...]
    # A word that is a token is taken whole, whatever the merges would make of it.
    whole_words: bool = False
    adds_bos: bool = False
    # Text is brought into Unicode's composed form first.
    composes: bool = False

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _by_letters(number: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_SHARED = {
    "gpt-2 phi-2 mpt olmo granite-docling": Splitting((_GPT2,)),
    "smollm starcoder refact command-r": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 lfm2": Splitting(_by_letters(_DIGITS), whole_words=True, adds_bos=True),
    "smaug-bpe glm4": Splitting(_by_letters(_DIGITS), whole_words=True),
    "dbrx": Splitting(_by_letters(_DIGITS)),
    "qwen2 deepseek-r1-qwen": Splitting(_by_letters(_DIGIT), composes=True),
    "qwen35": Splitting(_by_letters(_DIGIT, r"\p{L}\p{M}"), composes=True),
    "tekken pixtral": Splitting(_by_case(_DIGIT), whole_words=True, adds_bos=True),
    "gpt-4o": Splitting(_by_case(_DIGITS, f"{_CONTRACTION}?"), whole_words=True),
    "minimax-m2": Splitting(_by_case(_DIGITS, f"{_CONTRACTION}?"), composes=True),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
    ),
}
# By `tokenizer.ggml.pre`.
SPLITTINGS = {name: splitting for names, splitting in _SHARED.items() for name in names.split()}
