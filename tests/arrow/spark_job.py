"""Run a model under Spark in local mode, on loopback, and print what came back as JSON."""

import json
import os
import sys

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

import tensorbind as tb
from tensorbind.arrow import BatchPredictor, loaded

spark = (
    SparkSession.builder.master("local[2]")
    .config("spark.driver.host", "127.0.0.1")
    .config("spark.driver.bindAddress", "127.0.0.1")
    .config("spark.ui.enabled", "false")
    .config("spark.ui.showConsoleProgress", "false")
    .config("spark.sql.execution.arrow.maxRecordsPerBatch", "16")
    .getOrCreate()
)
ragged = tb.Ragged(inputs="x", mask="mask", positions="positions", lengths="lengths", max_length=50)
config = tb.Config(sys.argv[1], ragged=ragged)
score = BatchPredictor(config, outputs=["mixed", "total"], keep="key")


def frame_of(rows):
    return spark.createDataFrame(spark.sparkContext.parallelize(rows, 6), "key long, x array<array<double>>")


def predictor_in_use(batches):
    for _ in score(batches):
        pass
    with loaded.Job(config).borrowed() as predictor:
        predictor.tasks = getattr(predictor, "tasks", 0) + 1
        yield pa.record_batch(
            {"pid": [os.getpid()], "tasks": [predictor.tasks], "threads": [predictor.threads()]}
        )


frame = frame_of(list(enumerate(json.load(sys.stdin))))
schema = from_arrow_schema(score.schema(to_arrow_schema(frame.schema)))
report = {
    "rows": frame.mapInArrow(score, schema).collect(),
    "workers": frame.mapInArrow(predictor_in_use, "pid long, tasks long, threads long").collect(),
}
try:
    frame_of([(0, [[0.0, 0.0]] * 51)]).mapInArrow(score, schema).collect()
except Exception as error:
    report["failure"] = str(error)
spark.stop()
print(json.dumps(report))
