"""A pass that drops reshapes and transposes which undo each other, as those around fused operators do."""

from tensorbind.graph.editing import Graph
from tensorbind.graph.walking import attributes_of


def cancel_reshapes(graph: Graph) -> None:
    for last in graph.find("Reshape"):
        chain, result, node = [last], last.output[0], last
        # The order of the axes, while the transposes so far have not undone each other.
        order: list[int] = []
        while (found := graph.producer(node.input[0], "Reshape", "Transpose")) is not None:
            node = found
            chain.append(node)
            if node.op_type == "Transpose":
                if not (step := attributes_of(node).get("perm")):
                    break
                order = [step[axis] for axis in order or range(len(step))]
                order = [] if order == sorted(order) else order
            elif order:
                break
            elif (facts := graph.trusted_shapes).dims.get(node.input[0], 0) == facts.dims.get(result):
                add = graph.builder()
                add("Identity", node.input[0], name=result)
                graph.replace(chain, add.nodes, facts)
                break
