import functools

import pytest

from support.walkers import Walker


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    """By the style of its template, and by whether its markers are tokens."""
    return functools.cache(lambda style, as_tokens=True: Walker(tmp_path_factory.mktemp("chat"), style, as_tokens))
