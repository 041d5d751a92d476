"""A pool with batching, beside one ragged predictor that is given all the work at once.

all-MiniLM-L6-v2 encodes the 256 sentences of the ragged suite, three times over. For the pool, 32 threads
each call `predict` with one sentence, and take the next when it returns. The pool has its default size, one
member for each core, and is also timed without batching. Every side ends with one array for each sentence,
the results must agree, and the sides are timed in turns.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tensorbind as tb
from models import public
from scripts.benchmarks.measure import Report, in_turns
from scripts.benchmarks.suites import ragged

THREADS, REPEATS = 32, 3
POOL, OFFLINE = "tensorbind pool", "offline"


def run(report: Report) -> None:
    sentences, config = ragged.sentences(256), tb.Config(public.minilm(), ragged=ragged.RAGGED)

    def through(pool: tb.PredictorPool) -> list[np.ndarray]:
        answers = threads.map(lambda ids: pool.predict({"input_ids": [ids]}), sentences * REPEATS)
        return [answer["last_hidden_state"] for answer in answers]

    with (
        tb.PredictorPool(config, batching=True) as joining,
        tb.PredictorPool(config) as plain,
        tb.create_predictor(config) as predictor,
        ThreadPoolExecutor(THREADS) as threads,
    ):
        contenders = {
            POOL: lambda: through(joining),
            OFFLINE: lambda: [each for _ in range(REPEATS) for each in ragged.encode(predictor, sentences)],
            "pool without batching": lambda: through(plain),
        }
        np.testing.assert_allclose(
            *(np.concatenate(contenders[name]()) for name in (POOL, OFFLINE)), atol=1e-4
        )
        seconds = in_turns(contenders, rounds=5, pause=0.05)
    report.add(
        "MiniLM, 32 threads with one sentence each",
        "throughput over the offline ragged run's",
        seconds[OFFLINE] / seconds[POOL],
        at_least=0.9,
        unit="sentences/s",
        readings={name: len(sentences) * REPEATS / total for name, total in seconds.items()},
    )
