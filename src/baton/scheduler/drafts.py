"""Guesses a sequence's next tokens by prompt lookup: what followed its last few tokens when they last appeared."""

_NGRAM_TOKENS = 3


class Drafter:
    def __init__(self) -> None:
        # Where each n-gram last ended, over the tokens indexed so far.
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = _NGRAM_TOKENS

    def draft(self, tokens: list[int], most: int) -> list[int]:
        """A wrong guess costs a row of the step, so a short match gets a short draft."""
        for end in range(self._indexed, len(tokens)):
            self._ends[tuple(tokens[end - _NGRAM_TOKENS : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        found = self._ends.get(tuple(tokens[-_NGRAM_TOKENS:]))
        if found is None:
            return []
        matched = _NGRAM_TOKENS
        while matched < min(found, most + _NGRAM_TOKENS) and tokens[found - matched - 1] == tokens[-matched - 1]:
            matched += 1
        # A match that runs into the present is a loop, and goes on as one.
        period = len(tokens) - found
        return [tokens[found + index % period] for index in range(min(most, matched - _NGRAM_TOKENS + 1))]
