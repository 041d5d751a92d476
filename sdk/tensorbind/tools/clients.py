"""The closed-loop callers that bench and tune time."""

from collections.abc import Callable

from tensorbind.predictor import Predictor
from tensorbind.predictor.predictor import session_of
from tensorbind.tools.inputs import Sample
from tensorbind.tools.timing import Client


def predicting(predictor: Predictor, sample: Sample) -> Client:
    """A client that calls `predict`, so inputs are copied in and it owns the outputs."""
    feed, predict = sample.feed(), predictor.predict
    return Client(lambda: predict(feed), resetter(predictor, sample))


def resetter(predictor: Predictor, sample: Sample) -> Callable[[], None] | None:
    """`reset_state` if each run would be slower than the last, or would count towards a longest context."""
    plan = session_of(predictor).state_plan
    return predictor.reset_state if sample.grows_state(predictor) or (plan and plan.made) else None
