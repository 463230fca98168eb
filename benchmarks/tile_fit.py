"""Fits the weights of the tile cost model to the times from `benchmarks.tiles --json`.

python -m benchmarks.tile_fit FILE...
"""

import json
import sys
from pathlib import Path

import numpy as np

from texeltwin.accelerated.lowering.gemm.cost import family_of, terms
from texeltwin.accelerated.lowering.gemm.tiles import Product, Tile
from texeltwin.accelerated.lowering.profile import H200_WEIGHTS

STEPS = 60_000


class Times:
    """One row for each problem, and one column for each tile tried on it."""

    def __init__(self, problems):
        shape = (len(problems), max(len(x["tiles"]) for x in problems))
        self.logs, self.passes = np.full(shape, np.nan), np.ones(shape)
        self.families = np.zeros(shape, int)
        self.terms = [np.ones((*shape, len(x))) for x in H200_WEIGHTS[0]]
        for i, problem in enumerate(problems):
            product = Product(*problem["product"])
            for j, (fields, seconds) in enumerate(zip(problem["tiles"], problem["seconds"])):
                tile = Tile(*fields)
                self.logs[i, j], self.passes[i, j] = np.log(1e9 * seconds), tile.passes(product)
                self.families[i, j] = family_of(tile)
                for array, values in zip(self.terms, terms(tile, product, problem["cores"])):
                    array[i, j] = values
        self.tried = ~np.isnan(self.logs)
        self.losses = np.nan_to_num(self.logs - np.nanmin(self.logs, 1, keepdims=True))

    def judge(self, weights):
        """A score to minimize, and the log time lost on each problem by the tile ranked first."""
        throughput, latency, ending = (
            np.einsum("ijk,ijk->ij", x, w[self.families]) for x, w in zip(self.terms, weights)
        )
        logs = np.log(self.passes * np.hypot(throughput, latency) + ending)
        logs[~self.tried] = np.inf
        # Tiles that are ranked nearly first count too, so that a fit cannot rest on luck.
        odds = np.exp((logs.min(1, keepdims=True) - logs) / 0.02)
        lost = (odds * self.losses).sum(1) / odds.sum(1)
        error = np.abs(logs - self.logs)[self.tried]
        return error.mean() + 2 * lost.mean(), self.losses[range(len(logs)), logs.argmin(1)]


def main():
    times = Times([x for path in sys.argv[1:] for x in json.loads(Path(path).read_bytes())])
    weights = [np.array(group) + 0.01 for group in zip(*H200_WEIGHTS)]
    rng, (best, lost) = np.random.default_rng(0), times.judge(weights)
    print(
        f"Before: the first choice loses {lost.mean():.1%} on average, and {lost.max():.0%} at most"
    )
    for _ in range(STEPS):
        size = rng.choice((0.03, 0.2, 1))
        trial = [
            x * np.exp(rng.normal(0, size, x.shape) * (rng.random(x.shape) < 0.1)) for x in weights
        ]
        score, losses = times.judge(trial)
        if score < best:
            best, lost, weights = score, losses, trial
    print(f"After: {lost.mean():.1%} and {lost.max():.0%}")
    for groups in zip(*weights):
        rounded = tuple(tuple(float(f"{round(x, 3):.2g}") for x in group) for group in groups)
        print(f"{rounded},")


if __name__ == "__main__":
    main()
