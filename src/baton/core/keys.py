"""Names for prefixes that end on a page border."""

from array import array
from hashlib import blake2b

# Names the state after a prefix of tokens.
Key = bytes


def extend_keys(keys: list[Key], tokens: list[int], length: int, page_tokens: int, salt: bytes) -> None:
    """Makes `keys[i]` name `tokens[: (i + 1) * page_tokens]`, for every border up to `length`.

    The hash is cryptographic because a collision would hand one client's state to another. The salt, of up to 64
    bytes, keys it.
    """
    for end in range((len(keys) + 1) * page_tokens, length + 1, page_tokens):
        page = array("i", tokens[end - page_tokens : end]).tobytes()
        keys.append(blake2b((keys[-1] if keys else b"") + page, digest_size=16, key=salt).digest())
