"""Whole networks on both twins. `TEXELTWIN_ALL_MODELS=1` adds the slow and the published ones."""

import os

import models
import numpy as np
import pytest
import torch

import texeltwin as tt

EVERYTHING = bool(os.environ.get("TEXELTWIN_ALL_MODELS"))
slow = pytest.mark.skipif(not EVERYTHING, reason="set TEXELTWIN_ALL_MODELS=1")
twins = pytest.mark.parametrize("backend", ["reference", "vulkan"])
QUICK = ("resnet18", "mobilenet_v3", "unet")


@pytest.fixture
def agrees(backend, record_property):
    def check(module, example, runs=(), dynamic_shapes=None):
        with tt.compile(tt.from_torch(module, example, dynamic_shapes), backend) as model:
            for inputs in (example, *runs):
                with torch.no_grad():
                    want = module(*inputs).numpy()
                (got,) = model(*inputs)
                assert got.shape == want.shape
                error = np.abs(got - want).max() / np.abs(want).max()
                record_property("error", float(error))
                assert error < 1e-4

    torch.manual_seed(0)
    return check


@twins
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else slow) for name in models.RANDOM]
)
def test_network_with_random_weights(name, agrees):
    size = 224 if EVERYTHING else 64
    module, x = models.random_model(name), torch.randn(1, 3, size, size)
    with torch.no_grad():
        want, other = module(x), module(torch.randn_like(x))
    assert (want - other).abs().max() > 1e-3 * want.abs().max(), "the input barely matters"
    agrees(module, (x,))


@slow
@twins
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("microsoft/resnet-50", (1, 3, 224, 224)),
        ("google/vit-base-patch16-224", (1, 3, 224, 224)),
        ("openai/whisper-tiny", (1, 80, 3000)),
    ],
)
def test_published_model(name, shape, agrees):
    agrees(models.published_model(name), (torch.randn(shape),))


@twins
@pytest.mark.parametrize(
    "name",
    [
        "tiny_bert",
        "tiny_gpt2",
        pytest.param("sentence-transformers/all-MiniLM-L6-v2", marks=slow),
        pytest.param("distilbert/distilgpt2", marks=slow),
    ],
)
def test_language_model_at_several_lengths_from_one_build(name, agrees):
    module = models.published_model(name) if "/" in name else getattr(models, name)()

    def inputs(length):
        ids = torch.randint(module.model.config.vocab_size, (2, length))
        mask = torch.arange(length) < torch.tensor([[length], [length // 2 + 1]])
        return (ids, mask.long())[: len(module.names)]

    dims = [{1: torch.export.Dim("length", max=64)}] * len(module.names)
    agrees(module, inputs(16), [inputs(n) for n in (1, 64, 7, 33)], (tuple(dims),))
