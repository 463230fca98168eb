from texeltwin.fuzz.generate.draft import MODERATE, VARIANT_OF, Draft, Value, generates
from texeltwin.fuzz.generate.ops.movement import HAS_DIMS
from texeltwin.fuzz.generate.ops.reduction import along_one_dim, offset_data

_EPSILONS = (1e-5, 1e-3, 0.5, 1e-12)

generates("softmax", "log_softmax", weight=2, family="along one dim")(along_one_dim)
VARIANT_OF["log_softmax"] = "softmax"


@generates("layer_norm", "rms_norm", weight=2, family="norm")
def norm(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, HAS_DIMS, kind=offset_data(draft, op == "layer_norm"))
    rank = min(draft.pick((1, 1, 1, 2, 3)), x.rank)
    count = 2 if op == "layer_norm" else 1
    affine = [
        draft.shaped(x.dims[-rank:], dtype, constant=80) if draft.chance(70) else None
        for _ in range(count)
    ]
    return draft.tuned(op, x, *affine, rank=rank, eps=draft.pick(_EPSILONS))


def add_batch_norm(draft: Draft, x: Value, constant: float) -> Value:
    kinds = (MODERATE, MODERATE, MODERATE, "positive")
    vectors = [draft.source(x.dims[1:2], x.dtype, kind, constant) for kind in kinds]
    return draft.node("batch_norm", x, *vectors, eps=draft.pick(_EPSILONS))


@generates("batch_norm", weight=2)
def batch_norm(draft: Draft, op: str, dtype: str) -> Value:
    return add_batch_norm(draft, draft.tensor(dtype, HAS_DIMS[1:]), constant=70)
