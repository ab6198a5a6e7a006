"""Each row through its own adapter, on every backend."""

import numpy as np
import pytest

from baton.backends.adapters import LowRank, pack_adapter
from support.executors import ALL_KERNELS
from support.kernels import check, normal, run, stored_as

pytestmark = pytest.mark.parametrize("kernels", ALL_KERNELS)
INPUTS, OUTPUTS = 71, 37


def low_rank(rank, seed=0):
    halves = normal(rank, INPUTS, seed=seed, scale=0.2), normal(OUTPUTS, rank, seed=seed, scale=0.2)
    down, up = (stored_as("bfloat16", half)[1] for half in halves)
    return LowRank(down, normal(rank, seed=seed), up)


def second_site(g, rows):
    x, out = rows.split(INPUTS, OUTPUTS)
    return g.adapt(x, 1, scale=0.5, add_to=out)


def expected(rows, site):
    x, out = np.split(rows.astype(float), [INPUTS], 1)
    return out + 0.5 * (x @ site.down.T * site.scales) @ site.up.T


@pytest.mark.parametrize("rank", [1, 16, 35])
def test_it_adds_its_product_whatever_the_others_have(kernels, rank):
    x, site = normal(19, INPUTS + OUTPUTS), low_rank(rank)
    adapters = pack_adapter([low_rank(3), site])[0], pack_adapter([None, low_rank(20, seed=1)])[0], None
    check(kernels, x, second_site, expected(x, site), adapters=adapters)


def test_rows_without_an_adapter_or_without_this_site_stay_as_they_are(kernels):
    x, other = normal(3, INPUTS + OUTPUTS), pack_adapter([None, low_rank(4)])[0]
    for own in None, pack_adapter([low_rank(4), None])[0]:
        assert (run(kernels, x, second_site, company=1, adapters=(own, other)) == x[:, INPUTS:]).all()
