"""Whether a model's requests may be joined into batches."""

from tensorbind.serving.interface import Interface
from tensorbind.serving.repository.plan import Plan
from tensorbind.serving.scheduling.graph_facts import GraphFacts


def batching_obstacle(plan: Plan, interface: Interface, facts: GraphFacts, setting: str) -> str | None:
    """Why each request must run alone, or None if rows are known to be independent."""
    if interface.is_stateful:
        return "the model keeps state"
    is_vouched = plan.declared.max_batch_size and plan.declared.HasField("dynamic_batching")
    if setting == "off" and not is_vouched:
        return "batching is off"
    for name in sorted(interface.required):
        port = interface.inputs[name]
        if port.shape is not None and port.shape[:1] != (-1,) and not port.shared:
            return f"input {name!r} has no free first axis"
    is_vouched = is_vouched or setting == "on"
    if (ragged := plan.config.ragged) is not None:
        # For a padded model, the predictor decides which sequences share a run.
        may_mix = ragged.offsets and not is_vouched
        return "it takes packed data whole, and is not known to keep the sequences apart" if may_mix else None
    if not is_vouched:
        return facts.obstacle
    return (
        f"the first axis of output {facts.uncounted[0]!r} is not known to be the batch"
        if facts.uncounted
        else None
    )
