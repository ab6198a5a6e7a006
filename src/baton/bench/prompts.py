"""Token ids of natural text that share no prefix, with each other or with earlier runs."""

import random
import re
from collections.abc import Callable
from importlib.resources import files

STORY = files("baton.bench").joinpath("story.txt").read_text()
# Random words first, so that no two prompts share even a page.
_OPENING_TOKENS = 4


class Prompts:
    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self.encode = encode
        self._sentences = [encode(f" {sentence}") for sentence in re.split(r"(?<=\.)\s+", STORY.strip())]
        self._words = sorted({token for sentence in self._sentences for token in sentence})
        self._random = random.Random()

    def fresh(self, length: int) -> list[int]:
        tokens = self._random.choices(self._words, k=_OPENING_TOKENS)
        while len(tokens) < length:
            for sentence in self._random.sample(self._sentences, len(self._sentences)):
                tokens += sentence
        return tokens[:length]
