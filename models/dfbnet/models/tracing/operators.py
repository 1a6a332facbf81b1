"""The operators that a checkpoint may hold.

A checkpoint is a program from a file. So each of these only computes, and checks its own bounds.
PyTorch has many others that read files or trust their arguments: `_reshape_alias` will read past
the end of a tensor.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from dfbnet.engines.errors import DfbnetError
from dfbnet.models.tracing import onnx_operator

# For picking among an operator's results, and for arithmetic on the batch size.
_PYTHON = ("getitem", "add", "sub", "mul", "floordiv")

_ATEN_BY_KIND = {
    "products": """
        addbmm addmm addmv addr baddbmm bilinear bmm cdist conv1d conv2d conv3d conv_transpose1d
        conv_transpose2d conv_transpose3d convolution cosine_similarity cross dot einsum inner kron
        linalg_cross linalg_matmul linalg_vecdot linear matmul mm mv outer pairwise_distance
        scaled_dot_product_attention tensordot _native_multi_head_attention
        _transformer_encoder_layer_fwd gru gru_cell lstm lstm_cell rnn_relu rnn_tanh""",
    "normalisation": """
        batch_norm group_norm instance_norm layer_norm native_batch_norm native_group_norm
        native_layer_norm renorm rms_norm _native_batch_norm_legit
        _native_batch_norm_legit_no_training _weight_norm""",
    "activations": """
        celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid
        log_softmax mish prelu relu relu6 rrelu selu sigmoid silu softmax softplus softshrink tanh
        threshold _log_softmax _softmax alpha_dropout dropout feature_alpha_dropout
        feature_dropout""",
    "pooling and resampling": """
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
        adaptive_max_pool2d adaptive_max_pool3d affine_grid_generator avg_pool1d avg_pool2d
        avg_pool3d col2im grid_sampler im2col max_pool1d max_pool1d_with_indices max_pool2d
        max_pool2d_with_indices max_pool3d max_pool3d_with_indices upsample_bicubic2d
        upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
        upsample_nearest3d upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d""",
    "arithmetic": """
        abs absolute acos acosh add addcdiv addcmul arccos arcsin arctan arctan2 asin asinh atan
        atan2 atanh ceil clamp clamp_max clamp_min clip copysign cos cosh deg2rad div divide erf
        erfc erfinv exp exp2 expm1 fake_quantize_per_channel_affine fake_quantize_per_tensor_affine
        float_power floor floor_divide fmax fmin fmod frac heaviside hypot lerp lgamma log log10
        log1p log2 logaddexp logit maximum minimum mul multiply nan_to_num neg negative pow rad2deg
        reciprocal remainder round rsqrt rsub sgn sign sin sinc sinh special_erf special_expit
        sqrt square sub subtract tan true_divide trunc xlogy""",
    "comparisons": """
        bitwise_and bitwise_not bitwise_or bitwise_xor eq ge greater greater_equal gt isclose
        isfinite isinf isnan le less less_equal logical_and logical_not logical_or logical_xor lt
        masked_fill ne not_equal where __and__ __or__ __xor__""",
    "reductions": """
        all amax amin aminmax any argmax argmin argsort count_nonzero cummax cummin cumprod cumsum
        diff kthvalue linalg_matrix_norm linalg_norm linalg_vector_norm logcumsumexp logsumexp max
        mean median min nanmean nansum norm prod quantile sort std std_mean sum topk trace var
        var_mean""",
    "spectra and factors": """
        angle complex conj fft_fft fft_fft2 fft_fftn fft_fftshift fft_ifft fft_ifft2 fft_ifftn
        fft_ifftshift fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn imag linalg_det
        linalg_eigh linalg_inv linalg_solve linalg_svd polar real view_as_complex view_as_real""",
    "shapes": """
        alias as_strided atleast_1d atleast_2d atleast_3d broadcast_tensors broadcast_to cat
        channel_shuffle chunk clone concat concatenate constant_pad_nd contiguous copy detach diag
        diag_embed diagonal dstack expand expand_as flatten flip fliplr flipud hstack
        lift_fresh_copy mH mT meshgrid moveaxis movedim narrow numpy_T pad permute pixel_shuffle
        pixel_unshuffle ravel reflection_pad1d reflection_pad2d repeat repeat_interleave
        replication_pad1d replication_pad2d reshape reshape_as roll rot90 split split_with_sizes
        squeeze stack swapaxes swapdims sym_numel sym_size t tensor_split tile to transpose tril
        triu type_as unbind unflatten unfold unsafe_chunk unsafe_split unsqueeze view view_as
        vstack _to_copy""",
    "indexing": """
        bucketize diagonal_scatter embedding gather index index_add index_copy index_fill index_put
        index_select masked_scatter one_hot scatter scatter_add scatter_reduce select
        select_scatter slice slice_scatter take take_along_dim""",
    "new tensors": """
        arange eye fill full full_like linspace logspace new_full new_ones new_zeros ones ones_like
        scalar_tensor tril_indices triu_indices zero zeros zeros_like""",
}
_ATEN = frozenset(" ".join(_ATEN_BY_KIND.values()).split())
# These would show whatever lay in memory, so their results are zeroed.
_UNINITIALISED = ("empty", "empty_like", "new_empty")


def find_operator(name: str) -> Callable[..., Any]:
    if name == onnx_operator.NAME:
        return onnx_operator.call
    if name in _PYTHON:
        return getattr(operator, name)  # type: ignore[no-any-return]
    packet, _, overload = name.removeprefix("aten.").partition(".")
    if packet in _ATEN or packet in _UNINITIALISED:
        found: Any = getattr(getattr(torch.ops.aten, packet, None), overload, None)
        schema = getattr(found, "_schema", None)
        # TorchScript has overloads for lists and text under the same names.
        if schema and "Tensor" in str(schema) and not schema.is_mutable:
            if packet in _UNINITIALISED:
                return lambda *args, **kwargs: torch.zeros_like(found(*args, **kwargs))
            return found  # type: ignore[no-any-return]
    raise DfbnetError(f"a checkpoint cannot hold the operator {name}")
