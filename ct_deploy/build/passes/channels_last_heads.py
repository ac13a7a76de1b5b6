"""The heads' last convolutions as matrix products."""

import onnx_ir as ir

from ct_deploy.build.graph import (
    TO_NCHW,
    TO_NHWC,
    Writer,
    dense_maps,
    ints,
    is_plain,
    made_by,
    operand,
    replace,
    weights_of,
)


def finish_heads_channels_last(model: ir.Model) -> None:
    """Rewrite each 1x1 convolution that gives a dense map as a channels-last MatMul.

    It stays in float after INT8 layers, whose results are channels-last: a Conv would convert the layout twice.
    """
    op = Writer(model.graph)
    for dense in dense_maps(model):
        conv = made_by(dense, "Conv")
        if conv is None or (weights := weights_of(conv)) is None or weights[0].shape[2:] != (1, 1):
            continue
        if is_plain(conv) and ints(conv, "strides", (1, 1)) == (1, 1) and not any(ints(conv, "pads")):
            product = op.MatMul(op.Transpose(operand(conv), perm=TO_NHWC), weights[0][:, :, 0, 0].T, name=conv.name)
            replace(dense, op.Transpose(op.Add(product, weights[1]), perm=TO_NCHW))
