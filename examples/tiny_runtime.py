"""A runtime to put under test. Try `texeltwin fuzz --backend tiny_runtime:Faulty` from here."""

import numpy as np

import texeltwin as tt


class Program:
    def __init__(self, graph, kernels):
        self.graph, self.kernels = graph, kernels

    def run(self, arguments):
        graph = self.graph
        values = {**graph.constants, **{x.name: a for x, a in zip(graph.inputs, arguments)}}
        for node in graph.nodes:
            operands = [values[x] if isinstance(x, str) else np.float32(x) for x in node.inputs]
            with np.errstate(all="ignore"):
                values[node.output] = self.kernels[node.op](*operands, **node.attrs)
        return [np.array(values[name]) for name in graph.outputs]

    def reset(self):
        pass

    def close(self):
        pass


class Tiny:
    description = "a tiny runtime"

    def __init__(self):
        self.kernels = {
            "add": np.add,
            "mul": np.multiply,
            "relu": lambda x: np.maximum(x, 0),
            "permute": lambda x, dims: np.transpose(x, dims),
        }
        self.support = tt.Support(self.kernels, ["float32"], state=False, symbols=False)

    def compile(self, graph, options):
        return Program(graph, self.kernels)

    def close(self):
        pass


class Faulty(Tiny):
    def __init__(self):
        super().__init__()
        self.kernels["relu"] = lambda x: np.fmax(x, 0)  # Turns NaN into 0, as GLSL's max may.
