"""Another checkpoint in the place of the one that is served."""

import numpy as np
import pytest
import torch

from baton import StartupError
from baton.models.loader import load_model
from baton.models.successor import weights_for
from support.checkpoints import edit_json, edit_tensors, write_checkpoint
from support.engines import random_prompt
from support.executors import ALL_KERNELS, backend_of, score

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def digest(served, folder):
    weights = weights_for(served.graph, load_model(str(folder), check_finite=True))
    return backend_of(ALL_KERNELS[0]).layout(served.graph).store(weights)[1]


@pytest.mark.parametrize("kernels", [ALL_KERNELS[0], "torch", "triton"])
def test_an_executor_with_replaced_weights_is_one_that_started_with_them(tiny, copy_of, kernels):
    edit_tensors(folder := copy_of("llama-biased"), lambda own: {name: 0.9 * one for name, one in own.items()})
    old, new, tokens = load_model(str(tiny("llama-biased"))), load_model(str(folder)), random_prompt(6)
    replaced = score(kernels, old, tokens, new_weights=weights_for(old.graph, new))
    assert (replaced == score(kernels, new, tokens)).all()
    assert np.abs(replaced - score(ALL_KERNELS[0], old, tokens)).mean() > 0.03


def test_a_trainer_may_save_fp32_and_store_or_drop_a_tied_head(tmp_path):
    folders = [write_checkpoint(tmp_path / str(n), "llama", torch.bfloat16, tie_word_embeddings=True) for n in (0, 1)]
    edit_tensors(folders[1], lambda own: own | {HEAD: own[TABLE].clone()})
    models = [load_model(str(folder)) for folder in folders]
    digests = [digest(model, folder) for model, folder in zip(models, folders, strict=True)]
    edit_tensors(folders[1], lambda own: {name: one.float() for name, one in own.items()})
    assert [digest(model, folder) for model, folder in zip(models, folders[::-1], strict=True)] == digests
    edit_tensors(folders[1], lambda own: own | {HEAD: own[HEAD] + 1})
    with pytest.raises(StartupError, match="head differs from its embedding"):
        digest(models[0], folders[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_checkpoint_that_has_diverged_is_refused(tiny, copy_of, dtype, value):
    served, folder = load_model(str(tiny("llama"))), copy_of("llama")
    limits = torch.tensor([torch.finfo(dtype).min, torch.finfo(dtype).max], dtype=dtype)
    edit_tensors(folder, lambda own: own | {TABLE: own[TABLE].to(dtype).put_(torch.tensor([5, 6]), limits)})
    digest(served, folder)
    edit_tensors(folder, lambda own: own | {TABLE: own[TABLE].put_(torch.tensor(7), torch.tensor(value, dtype=dtype))})
    with pytest.raises(StartupError, match=f"{TABLE} holds a NaN or an infinity"):
        digest(served, folder)


def test_another_model_is_refused(tiny, copy_of):
    served = load_model(str(tiny("llama")))
    edit_json((folder := copy_of("llama")) / "config.json", rms_norm_eps=0.1)
    for other, words in (folder, "other sizes or settings"), (tiny("granite"), "other layers"):
        with pytest.raises(StartupError, match=words):
            digest(served, other)
    with pytest.raises(StartupError, match="int4 weights where the model has float32"):
        weights_for(served.graph, load_model(str(tiny("llama")), quantization="int4"))
