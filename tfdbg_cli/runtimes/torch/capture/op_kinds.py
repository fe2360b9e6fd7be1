"""The kind of each aten op, and other facts about them. An in-place or foreach op is listed under its plain name."""

from tfdbg_cli.trace.ops.kinds import OpKind, kinds_by_op

KINDS = kinds_by_op(
    {
        OpKind.ADD: "add",
        OpKind.SUBTRACT: "sub rsub",
        OpKind.MULTIPLY: "mul",
        OpKind.DIVIDE: "div true_divide floor_divide remainder fmod",
        OpKind.RECIPROCAL: "reciprocal",
        OpKind.POWER: "pow float_power",
        OpKind.SQRT: "sqrt",
        OpKind.RSQRT: "rsqrt",
        OpKind.LOG: "log log2 log10",
        OpKind.LOG1P: "log1p",
        OpKind.EXP: "exp exp2 expm1 sinh cosh",
        OpKind.UNIT_DOMAIN: "asin acos atanh erfinv",
        OpKind.SATURATING: "sigmoid tanh erf hardsigmoid",
        OpKind.CAST: "_to_copy to type_as copy",
        OpKind.QUANTIZE: "quantize_per_tensor quantize_per_channel",
        OpKind.DEQUANTIZE: "dequantize",
        OpKind.SELECT: "where masked_fill",
        OpKind.ELEMENTWISE: "gelu gelu_backward hardtanh hardtanh_backward hardswish leaky_relu leaky_relu_backward "
        "elu elu_backward softplus softplus_backward mish threshold log_sigmoid_forward nan_to_num",
        OpKind.REDUCE: "sum nansum mean nanmean prod amax amin max min aminmax argmax argmin any all var std var_mean "
        "std_mean logsumexp norm linalg_vector_norm median nanmedian",
        OpKind.SOFTMAX: "_softmax _log_softmax _safe_softmax softmax log_softmax",
        OpKind.NORMALIZE: "native_layer_norm layer_norm rms_norm _fused_rms_norm native_group_norm native_batch_norm "
        "_native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm miopen_batch_norm",
        OpKind.MATMUL: "mm bmm mv dot matmul addmm addmv baddbmm",
        OpKind.CONVOLUTION: "convolution _convolution conv1d conv2d conv3d",
        OpKind.ATTENTION: "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu "
        "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
        "_scaled_dot_product_cudnn_attention",
        OpKind.RESHAPE: "view _unsafe_view _reshape_alias reshape squeeze unsqueeze flatten unflatten clone "
        "contiguous detach alias view_as",
        OpKind.TRANSPOSE: "t transpose permute movedim flip roll pixel_shuffle pixel_unshuffle",
        OpKind.MOVE: "slice select narrow expand split split_with_sizes unsafe_split chunk unbind diagonal unfold "
        "as_strided cat stack repeat index index_select gather take masked_select embedding tril triu diag_embed "
        "constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d upsample_nearest1d "
        "upsample_nearest2d im2col index_put _index_put_impl index_copy index_fill scatter masked_scatter "
        "slice_scatter select_scatter slice_backward select_backward diagonal_backward",
        OpKind.CONSTANT: "lift_fresh scalar_tensor full full_like new_full zeros zeros_like new_zeros ones ones_like "
        "new_ones fill zero arange linspace eye",
        OpKind.UNINITIALISED: "empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize",
    }
)

# The arguments that an execution lists, where the op's kind needs another order than its schema has.
INPUT_ORDERS = {
    "rsub": "other self",
    "masked_fill": "mask value self",
    "addmm": "mat1 mat2 self",
    "addmv": "mat vec self",
    "baddbmm": "batch1 batch2 self",
}

# A number in one of these places is an operand; in any other it is a setting.
NUMBER_OPERANDS = frozenset({"self", "other", "exponent", "value", "min", "max"})

# Their `self` gives a shape or a place to write to: its elements are never read.
IGNORE_SELF = frozenset(
    "copy fill zero normal uniform random exponential cauchy log_normal geometric resize set".split()  # noqa: SIM905
)

# Besides those that only move elements, these cannot make a NaN or an Inf from finite inputs.
BOUNDED = frozenset(
    """relu threshold_backward abs neg sign sgn sin cos tanh sigmoid erf gelu clamp clamp_min clamp_max maximum minimum
    amax amin max_pool2d_with_indices where _softmax zeros zeros_like new_zeros ones ones_like new_ones zero rand randn
    rand_like randn_like bernoulli""".split()  # noqa: SIM905
)

# These read only the elements of their first argument that they pick, or write only those in place.
PICK_PART = frozenset(
    """select slice narrow index index_select embedding gather take
    index_put_ _index_put_impl_ index_copy_ index_fill_ scatter_""".split()  # noqa: SIM905
)

# These only test a tensor, so reading it does not make it a result. isfinite and isclose are made of eq and ne.
TESTS = frozenset({"isnan", "isinf", "isposinf", "isneginf", "isfinite", "isclose", "allclose", "equal", "eq", "ne"})
