"""The networks that are timed, each with random weights and an input of batch 1."""

import torch
from torch import nn

from tests.support.models import RANDOM, random_model


class Block(nn.Module):
    def __init__(self, width, heads, norm_first):
        super().__init__()
        self.heads, self.norm_first = heads, norm_first
        self.qkv, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def attend(self, x):
        batch, tokens, width = x.shape
        parts = self.qkv(x).chunk(3, -1)
        q, k, v = (part.reshape(batch, tokens, self.heads, -1).transpose(1, 2) for part in parts)
        heads = nn.functional.scaled_dot_product_attention(q, k, v)
        return self.merge(heads.transpose(1, 2).reshape(batch, tokens, width))

    def forward(self, x):
        if self.norm_first:
            x = x + self.attend(self.first(x))
            return x + self.mlp(self.second(x))
        x = self.first(x + self.attend(x))
        return self.second(x + self.mlp(x))


class ViT(nn.Module):
    def __init__(self, width=384):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.token = nn.Parameter(torch.randn(1, 1, width))
        self.places = nn.Parameter(torch.randn(1, 197, width))
        self.blocks = nn.Sequential(
            *(Block(width, 6, True) for _ in range(12)), nn.LayerNorm(width)
        )
        self.head = nn.Linear(width, 1000)

    def forward(self, x):
        patches = self.patches(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(len(x), -1, -1), patches], 1) + self.places
        return self.head(self.blocks(tokens)[:, 0])


def network(name, batch=1):
    """The same module and input in every process."""
    torch.manual_seed(0)
    if name == "minilm":
        module = nn.Sequential(*(Block(384, 12, False) for _ in range(6)))
        return module.eval(), torch.randn(batch, 128, 384)
    module = random_model(name) if name in RANDOM else {"vit_s16": ViT}[name]()
    return module.eval(), torch.randn(batch, 3, 224, 224)
