"""A rewrite for the wide last layer of sequence classifiers."""

from onnx import TensorProto

from tensorbind.graph.editing import Graph, edited, is_operator

_FEWEST_COLUMNS = 1024  # Narrower layers gain less than the reshaping costs, and may be parts of attention.


def flatten_wide_layers(graph: Graph) -> None:
    """Run a wide MatMul that follows a Transpose, and its bias, as one Gemm over all the rows.

    onnxruntime would fuse the Transpose instead, and then multiply each sequence by the weights on its own.
    """
    for product in graph.find("MatMul"):
        source, total = product.input[0], graph.only_reader(product.output[0])
        if (
            total is None
            or not is_operator(total, "Add")
            or not is_operator(graph.producer(source), "Transpose")
        ):
            continue
        bias_name = total.input[total.input[0] == product.output[0]]
        weights, bias = graph.stored(product.input[1]), graph.stored(bias_name)
        if (
            weights is None
            or bias is None
            or weights.data_type != TensorProto.FLOAT
            or len(weights.dims) != 2
        ):
            continue
        dims = graph.shapes.dims.get(source, [])
        if list(bias.dims) != weights.dims[1:] or bias.dims[0] < _FEWEST_COLUMNS or len(dims) < 3:
            continue
        add = graph.builder()
        if graph.opset < 14:  # No Reshape can then give an axis of 0, so only the fusion is prevented.
            add.add(edited(product, [add("Reshape", source, [0] * len(dims)), product.input[1]]))
            graph.replace([product], add.nodes)
            continue
        rows = add("Gemm", add("Flatten", source, axis=len(dims) - 1), product.input[1], bias_name)
        target = add("Concat", add.sizes(source, range(len(dims) - 1)), list(bias.dims), axis=0)
        add("Reshape", rows, target, name=total.output[0], allowzero=1)
        graph.replace([product, total], add.nodes)
