"""A rewrite for weights that training has all but removed.

Weight decay leaves some below the smallest normal float. Many CPUs take a hundred times as long to multiply
by such a number.
"""

import numpy as np

from tensorbind.graph.editing import Graph, edited
from tensorbind.graph.passes.convolution import Convolution

_SMALLEST_NORMAL = 2.0**-126
# Beside a weight or a bias of this size, a subnormal one is far below the rounding of their sum.
_OUTWEIGHING = 2.0**-80


def zero_subnormal_weights(graph: Graph) -> None:
    """Make a convolution's subnormal weights zero, in the filters where they are lost in rounding."""
    for convolution in Convolution.find(graph, "Conv"):
        node = convolution.node
        weights = np.asarray(graph.constant(node.input[1]))
        sizes = np.abs(weights).reshape(len(weights), -1)
        is_subnormal = (sizes < _SMALLEST_NORMAL) & (sizes > 0)
        if not is_subnormal.any():
            continue
        is_subnormal &= (np.maximum(sizes.max(axis=1), np.abs(convolution.bias)) >= _OUTWEIGHING)[:, None]
        if is_subnormal.any():
            kept = graph.store(np.where(is_subnormal.reshape(weights.shape), np.float32(0), weights))
            new = edited(node, [node.input[0], kept, *node.input[2:]])
            graph.replace([node], [new], floats={node.input[0]: convolution.source_dims()})
