"""A worker knows a model by all of its files, and a job keeps one version."""

import pickle

import pyarrow as pa
import pytest

import tensorbind as tb
from tensorbind.arrow import BatchPredictor, loaded
from tests.support.external import SIZE, added, save


def result(job):
    with job.borrowed() as predictor:
        return added(predictor)


def test_a_job_keeps_its_weights_and_the_next_gets_the_new_ones(tmp_path):
    config = tb.Config(save(tmp_path, 1))
    job, version = loaded.Job(config), loaded.current_version(config)
    assert result(job) == 1
    save(tmp_path, 2)
    assert [result(job), result(loaded.Job(config, version)), result(loaded.Job(config))] == [1, 1, 2]


def test_a_worker_that_joins_late_needs_files_with_the_jobs_contents(tmp_path):
    version = loaded.current_version(tb.Config(save(tmp_path / "driver", 1)))
    assert result(loaded.Job(tb.Config(save(tmp_path / "same", 1)), version)) == 1
    with pytest.raises(tb.ModelError, match="Start the job again"):
        result(loaded.Job(tb.Config(save(tmp_path / "newer", 2)), version))
    assert loaded.current_version(tb.Config(tmp_path / "only on workers.onnx")) is None


def test_a_stream_and_the_copies_of_one_pickle_are_each_one_job(tmp_path):
    function, batch = BatchPredictor(save(tmp_path, 1, rows=True)), pa.record_batch({"x": [[0.0] * SIZE]})
    stream, task = function([batch, batch]), pickle.dumps(function)
    results = [next(stream)]
    save(tmp_path, 2, rows=True)
    results += [next(stream), pickle.loads(task)(batch), function(batch)]
    assert [result["y"][0][0].as_py() for result in results] == [1, 1, 1, 2]
