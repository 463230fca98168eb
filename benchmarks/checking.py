"""Times `tt.check` on three published models.

    python -m benchmarks.checking

For a first run on a machine, point TEXELTWIN_CACHE and the driver's own cache at empty folders.
"""

import time

import torch

import texeltwin as tt
from tests.support.models import published_model


def main():
    torch.manual_seed(0)
    image, tokens = torch.randn(1, 3, 224, 224), torch.randint(50257, (1, 128))
    for name, x in (
        ("microsoft/resnet-50", image),
        ("google/vit-base-patch16-224", image),
        ("distilbert/distilgpt2", tokens),
    ):
        graph = tt.from_torch(published_model(name), (x,))
        start = time.monotonic()
        report = tt.check(graph, x)
        print(f"{name}: {time.monotonic() - start:.1f} s\n{report}", flush=True)


if __name__ == "__main__":
    main()
