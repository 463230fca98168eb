"""The OpInfo entries that we support, and the reasons for which a sample may be skipped.

Left out are backward ops, and ops such as `eye` that PyTorch itself evaluates at import.
"""

_TORCH = """
H T __getitem__ __radd__ __rand__ __rdiv__ __rmatmul__ __rmod__ __rmul__ __ror__ __rpow__ __rsub__
__rxor__ _chunk_cat _native_batch_norm_legit abs acos acosh add addcdiv addcmul addmm
addmm.decomposed addmv addr alias_copy all amax amin aminmax any arange argmax argmin asin asinh
atan atan2 atanh atleast_1d atleast_2d atleast_3d baddbmm bitwise_and bitwise_not bitwise_or
bitwise_xor block_diag bmm bool broadcast_tensors broadcast_to byte cartesian_prod cat ceil char
chunk clamp clamp_max clamp_min clone column_stack conj conj_physical constant_pad_nd contiguous cos
cosh count_nonzero cross cumsum cumulative_trapezoid deg2rad diag diag_embed diagflat diagonal
diagonal_copy diagonal_scatter diff dist div.floor_rounding div.no_rounding_mode div.trunc_rounding
dot double dsplit
dstack einsum empty empty_like empty_permuted empty_strided eq erf exp exp2 expand expand_as
expand_copy expm1 fill flatten flip fliplr flipud float float_power floor floor_divide fmax fmin
fmod frac full full_like gather ge gradient grid_sampler_2d gt half heaviside hsplit hstack
index_add index_copy index_fill index_put index_select inner int isclose isfinite isinf isnan
isneginf isposinf isreal item kron ldexp le lerp linalg.cross linalg.diagonal linalg.matrix_norm
linalg.multi_dot linalg.norm linalg.vecdot linalg.vector_norm log log10
log1p log2 log_softmax log_softmax.with_dtype logaddexp logaddexp2 logical_and logical_not
logical_or logical_xor logit logsumexp long lt mH mT masked_fill matmul max.binary
max.reduction_no_dim max.reduction_with_dim maximum mean meshgrid.list_of_tensors
meshgrid.variadic_tensors min.binary min.reduction_no_dim min.reduction_with_dim minimum mm movedim
mul mv nan_to_num nanmean nansum narrow narrow_copy native_batch_norm native_group_norm
native_layer_norm ne neg new_empty new_empty_strided new_full new_ones new_zeros norm norm.fro
norm.inf ones ones_like outer permute permute_copy positive pow rad2deg ravel real reciprocal
remainder renorm repeat repeat_interleave reshape reshape_as resolve_conj resolve_neg roll rot90
round round.decimals_0 round.decimals_3 round.decimals_neg_3 rsqrt rsub scalar_tensor scatter
scatter_add select select_scatter sgn short sigmoid sign sin sinc sinh slice slice_scatter softmax
softmax.with_dtype special.entr special.ndtr special.xlog1py split split.list_args split_with_sizes
split_with_sizes_copy sqrt square squeeze squeeze.multiple squeeze_copy stack std std.unbiased
std_mean std_mean.unbiased sub sum sum_to_size t t_copy take take_along_dim tan tanh tensor_split
tensordot tile to torch.ops.aten._safe_softmax.default trace transpose transpose_copy trapezoid
trapz tril triu true_divide trunc unbind unbind_copy unflatten unfold unfold_copy unravel_index
unsafe_chunk unsafe_split unsqueeze unsqueeze_copy var var.unbiased var_mean var_mean.unbiased vdot
view view_as view_copy vsplit vstack where xlogy zero_ zeros zeros_like
"""
_FUNCTIONAL = """
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d alpha_dropout
avg_pool1d avg_pool2d batch_norm binary_cross_entropy binary_cross_entropy_with_logits celu
channel_shuffle conv1d conv2d conv_transpose1d conv_transpose2d cosine_embedding_loss
cosine_similarity cross_entropy dropout dropout2d dropout3d elu embedding
feature_alpha_dropout.with_train feature_alpha_dropout.without_train gelu glu grid_sample group_norm
hardshrink hardsigmoid hardswish hardtanh hinge_embedding_loss huber_loss instance_norm
interpolate.area interpolate.bicubic interpolate.bilinear interpolate.linear interpolate.nearest
interpolate.nearest-exact interpolate.trilinear kl_div l1_loss layer_norm leaky_relu linear
local_response_norm logsigmoid margin_ranking_loss max_pool1d max_pool2d max_pool3d max_unpool1d
max_unpool1d.grad max_unpool2d max_unpool2d.grad max_unpool3d max_unpool3d.grad mish mse_loss
multi_head_attention_forward multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss
nll_loss normalize one_hot pad.circular pad.constant pad.reflect pad.replicate
pad.replicate_negative pairwise_distance pixel_shuffle pixel_unshuffle poisson_nll_loss prelu relu
relu6 rms_norm scaled_dot_product_attention selu silu smooth_l1_loss soft_margin_loss softmin
softmin.with_dtype softplus softshrink softsign tanhshrink threshold triplet_margin_loss
triplet_margin_with_distance_loss unfold upsample_bilinear upsample_nearest
"""
_MASKED = """
amax amin argmax argmin cumsum log_softmax logaddexp logsumexp mean norm normalize softmax softmin
std sum var
"""
ENTRIES = {
    *_TORCH.split(),
    *(f"nn.functional.{name}" for name in _FUNCTIONAL.split()),
    *(f"masked.{name}" for name in _MASKED.split()),
}

_FLOAT_ONLY = "a convolution, average or blend of integers"
# By a part of the importer's error. Any other refusal is a failure.
REFUSALS = {
    "training mode": "training mode",
    "embedding_renorm": "training mode",
    "depend on data": "a shape depends on data",
    "depends on data": "a shape depends on data",
    "specialized integer from data-dependent": "a shape depends on data",
    "repeat_interleave.self_Tensor": "a shape depends on data",
    "tensor_split.tensor_indices_or_sections": "a shape depends on data",
    "narrow.Tensor": "a shape depends on data",
    "2 spatial dims": "three spatial dims",
    "_adaptive_avg_pool3d": "three spatial dims",
    "max_pool3d_with_indices": "three spatial dims",  # Older releases cannot decompose it.
    "_linalg_svd": "a norm that needs singular values",
    "scatter.reduce": "the deprecated `reduce` of scatter",
    "scatter.value_reduce": "the deprecated `reduce` of scatter",
    "convolution does not take int64": _FLOAT_ONLY,
    "avg_pool2d does not take int64": _FLOAT_ONLY,
    "upsample_bilinear2d does not take uint8": _FLOAT_ONLY,
    "upsample_bicubic2d.vec, which needs aten.__rshift__": _FLOAT_ONLY,
}


def skip_reason(error):
    return next((reason for part, reason in REFUSALS.items() if part in error), None)
