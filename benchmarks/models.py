"""Checks and times whole networks on us and on our peers, from host array to host array.

    python -m benchmarks.models [--models resnet18,minilm,resnet18*16] [--runtimes texeltwin,ncnn]

Each pair of model and runtime gets a process. They all prepare at once, and then take turns.
"""

import argparse
import functools
import multiprocessing
import os

from benchmarks.timing import median_seconds

# Of max |got - want| / max |want|. Past these, a time is shown as wrong.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.1}


def serve(pipe, model, runtime, precisions):
    import numpy as np
    import torch

    from benchmarks.networks import network
    from benchmarks.runtimes import RUNTIMES

    torch.set_num_threads(1)
    name, _, batch = model.partition("*")
    module, x = network(name, int(batch or 1))
    with torch.no_grad():
        want = module(x).numpy()
    array = x.numpy()
    calls = [RUNTIMES[runtime](module, x, precision) for precision in precisions]
    errors = [
        np.abs(call(array).reshape(want.shape) - want).max() / np.abs(want).max() for call in calls
    ]
    answer = "ready"
    while ask(pipe, answer):
        times = [median_seconds(functools.partial(call, array)) for call in calls]
        answer = list(zip(times, errors))
    os._exit(0)  # Some of the peers crash as they shut down.


def ask(pipe, message=None):
    """None if the other process has ended. One that failed has printed why."""
    try:
        if message:
            pipe.send(message)
        return pipe.recv()
    except (EOFError, OSError):
        return None


def cell(rounds, precisions):
    if None in rounds:
        return "failed"
    answer = [min(x) for x in zip(*rounds)]
    times = (
        f"{1e3 * seconds:.2f}" + ("" if error < TOLERANCES[precision] else " WRONG")
        for (seconds, error), precision in zip(answer, precisions)
    )
    return f"{' / '.join(times)} ({' / '.join(f'{error:.0e}' for _, error in answer)})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models",
        default="resnet18,resnet50,mobilenet_v2,vit_s16,minilm",
        help="NAME or NAME*BATCH",
    )
    parser.add_argument("--runtimes", default="texeltwin,ncnn,onnxruntime_webgpu,cuda_graph")
    parser.add_argument("--precisions", default="fp32,fp16")
    parser.add_argument("--rounds", type=int, default=1, help="Show the best of this many turns")
    *lists, rounds = vars(parser.parse_args()).values()
    models, runtimes, precisions = (text.split(",") for text in lists)
    context, pipes = multiprocessing.get_context("spawn"), {}
    for key in [(model, runtime) for model in models for runtime in runtimes]:
        pipes[key], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, *key, precisions), daemon=True).start()
        theirs.close()
    for pipe in pipes.values():
        ask(pipe)
    print(f"Milliseconds, {' / '.join(precisions)}, with the error against PyTorch in brackets\n")
    print(f"| Model | {' | '.join(runtimes)} |\n|---{'|---' * len(runtimes)}|")
    for model in models:
        turns = [[ask(pipes[model, runtime], "go") for runtime in runtimes] for _ in range(rounds)]
        cells = [cell(answers, precisions) for answers in zip(*turns)]
        print(f"| {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
