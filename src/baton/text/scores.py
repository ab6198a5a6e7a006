"""Logprobs as vLLM's clients read them."""

from dataclasses import dataclass

from baton.core.request import Token
from baton.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    # From 1.
    rank: int
    decoded_token: str


def by_token_id(token: Token, tokenizer: Tokenizer) -> dict[int, Logprob] | None:
    """The token itself, and then its alternatives, best first. None for a prompt's first token."""
    if token.logprob is None:
        return None
    listed = ((other, logprob, rank) for rank, (other, logprob) in enumerate(token.top_logprobs, 1))
    return {
        one: Logprob(logprob, rank, tokenizer.token_bytes(one).decode(errors="replace"))
        for one, logprob, rank in ((token.id, token.logprob, token.rank), *listed)
    }
