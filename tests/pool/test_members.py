import pickle

import numpy as np
import pytest

import tensorbind as tb
from tensorbind.runtime import cores
from tests.pool.support import DOUBLE, RUNNING_SUM, SCALED, all_busy, x


def sessions(pool):
    return pool.for_each(lambda predictor: predictor._session())


@pytest.mark.parametrize(
    ("settings", "size", "expected"),
    [
        ({}, None, (8, 1, 1)),
        ({}, 2, (2, 4, 7)),
        ({}, 3, (3, 2, 4)),
        ({}, 12, (12, 1, 1)),
        ({"threads": 4}, None, (2, 4, 7)),
        ({"threads": 2, "pool_size": 3}, None, (3, 2, 4)),
        ({"pool_size": 3}, 1, (1, 8, 8)),
    ],
)
def test_the_cores_are_divided(monkeypatch, settings, size, expected):
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    with tb.PredictorPool(tb.Config(DOUBLE, **settings), size) as pool:
        assert (len(pool), pool.threads(), pool.retrieve(0).threads()) == expected


def test_members_share_one_copy_of_the_weights(device):
    with tb.PredictorPool(tb.Config(DOUBLE, device=device), 3) as pool:
        assert len({id(session) for session in [*sessions(pool), pool.retrieve(2)._session()]}) == 1


def test_members_may_have_weights_and_threads_of_their_own():
    with tb.PredictorPool(tb.Config(DOUBLE, threads=2), 3, share_weights=False) as pool:
        assert len({id(session) for session in sessions(pool)}) == 3
        assert pool.for_each(tb.Predictor.threads) == [2, 2, 2]


def test_a_pool_spans_several_gpus_with_one_copy_of_the_weights_on_each(mock):
    with tb.PredictorPool(DOUBLE, 4, devices=["cuda:0", "cuda:1"]) as pool:
        assert [pool.retrieve(index).place() for index in range(4)] == ["cuda:0", "cuda:1"] * 2
        assert len({id(session) for session in sessions(pool)}) == 2
        everywhere = pool.for_each(lambda each: (str(each.place()), each.predict(x(4))["y"].item()))
        assert sorted(everywhere) == [("cuda:0", 8)] * 2 + [("cuda:1", 8)] * 2
        results = pool.map(x(*[n] * (1 + n % 3)) for n in range(200))
        assert [result["y"].tolist() for result in results] == [[2 * n] * (1 + n % 3) for n in range(200)]


def test_members_replay_cuda_graphs_whichever_thread_uses_them(cuda_device):
    with tb.PredictorPool(tb.Config(DOUBLE, device=cuda_device, cuda_graphs=True), 2) as pool:
        pool.warmup(x(0))
        assert [result["y"].item() for result in pool.map(x(n) for n in range(40))] == [*range(0, 80, 2)]
        assert [pool.predict(x(n))["y"].item() for n in range(5)] == [0, 2, 4, 6, 8]
        assert pool.retrieve(0).graph_status().replays > 0


def test_by_default_each_gpu_gets_one_member(mock):
    with tb.PredictorPool(DOUBLE, devices=["cuda:0", "cuda:1"]) as two:
        assert len(two) == 2
    with tb.PredictorPool(tb.Config(DOUBLE, device="auto")) as one:
        assert one.for_each(tb.Predictor.place) == ["cuda:0"]


def test_a_missing_gpu_fails_the_pool_and_closes_what_was_loaded(mock, monkeypatch):
    closed, close = [], tb.Predictor.close
    monkeypatch.setattr(tb.Predictor, "close", lambda self: (closed.append(self.place()), close(self)))
    with pytest.raises(tb.DeviceError):
        tb.PredictorPool(DOUBLE, devices=["cuda:0", "cuda:99"])
    assert closed == ["cuda:0"]


def test_a_pool_loads_from_a_tuned_settings_file(tmp_path):
    (tmp_path / "m.onnx").write_bytes(DOUBLE)
    tb.Config(tmp_path / "m.onnx", pool_size=3, threads=1).to_file(tmp_path / "tuned.toml")
    with tb.PredictorPool(tmp_path / "tuned.toml") as pool:
        assert repr(pool) == "<PredictorPool size=3 threads=1 devices=['cpu'] queued=0>"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"size": 0}, "size must be a whole number from 1 to 1,024, but it is 0"),
        ({"size": 10**9}, "size must be"),
        ({"size": 2.0}, "size must be"),
        ({"size": True}, "size must be"),
        ({"max_queue": 0}, "max_queue must be"),
        ({"devices": []}, "devices is empty"),
        ({"devices": [0, 1]}, "'cuda:N'"),
        ({"size": 1, "devices": ["cuda:0", "cuda:1"]}, "cannot use 2 devices"),
    ],
)
def test_bad_arguments_are_refused(arguments, reason):
    with pytest.raises(tb.ArgumentError, match=reason):
        tb.PredictorPool(DOUBLE, **arguments)


def test_a_pool_is_not_pickled():
    with tb.PredictorPool(DOUBLE, 1) as pool, pytest.raises(tb.UsageError, match="Send its Config"):
        pickle.dumps(pool)


def test_retrieve_gives_lasting_predictors_that_the_queue_leaves_alone():
    with tb.PredictorPool(DOUBLE, 2) as pool:
        with all_busy(pool):
            mine = pool.retrieve(np.int64(0))
        assert mine is pool.retrieve(0) is not pool.retrieve(1)
        mine.get_input_handle("x").copy_from_cpu([21.0])
        pool.for_each(lambda predictor: predictor.predict(x(1)))
        mine.run()
        assert mine.get_output_handle("y").copy_to_cpu() == [42]


@pytest.mark.parametrize("index", [2, -1, "0", None])
def test_retrieve_refuses_an_index_outside_the_pool(index):
    with tb.PredictorPool(DOUBLE, 2) as pool, pytest.raises(IndexError, match="predictors 0 to 1"):
        pool.retrieve(index)


def test_acquire_waits_for_a_free_member_and_returns_it_after_an_error():
    with tb.PredictorPool(DOUBLE, 2) as pool:
        with pool.acquire() as first, pool.acquire() as second:
            assert first is not second
            with pytest.raises(tb.QueueFullError, match=r"came free in 0\.01 s"), pool.acquire(wait=0.01):
                pass
            waiting = pool.submit(x(1))
            assert pool.queued() == 1
        assert waiting.result()["y"] == [2]
        with pytest.raises(tb.UnknownNameError), pool.acquire() as predictor:
            predictor.get_input_handle("nothing")
        assert len(set(pool.for_each(id))) == 2


def test_the_next_user_finds_no_input_or_result_of_the_last(device):
    with tb.PredictorPool(tb.Config(SCALED, device=device), 1) as pool:
        assert pool.predict(x(1) | {"k": [5.0]})["y"] == [5]
        with pool.acquire() as predictor:
            with pytest.raises(tb.NotReadyError):
                predictor.get_output_handle("y").copy_to_cpu()
            with pytest.raises(tb.NotReadyError, match="'x'"):
                predictor.run()
            predictor.get_input_handle("k").copy_from_cpu([7.0])
        assert pool.submit(x(1)).result()["y"] == [2]
        with pytest.raises(tb.NotReadyError, match="'x'"):
            pool.submit({}).result()


def test_the_next_user_does_not_write_to_the_last_ones_memory():
    source, target = np.ones(1, np.float32), np.zeros(1, np.float32)
    with tb.PredictorPool(DOUBLE, 1) as pool:
        with pool.acquire() as predictor:
            predictor.get_input_handle("x").share_external_data(source)
            predictor.get_output_handle("y").share_external_data(target)
            predictor.run()
        assert pool.submit(x(50)).result()["y"] == [100]
    assert (source, target) == ([1], [2])


def test_an_input_that_was_never_run_is_not_held_against_its_thread():
    with tb.PredictorPool(SCALED, 1) as pool:
        with pytest.raises(tb.NotReadyError):
            pool.predict({"k": [3.0]})
        assert pool.submit(x(1) | {"k": [4.0]}).result()["y"] == [4]
        assert pool.predict(x(1))["y"] == [2]


def test_closing_a_lent_predictor_leaves_its_member_open():
    with tb.PredictorPool(DOUBLE, 1) as pool:
        pool.submit_call(tb.Predictor.close).result()
        assert pool.retrieve(0).predict(x(1))["y"] == [2]
        assert pool.submit(x(2)).result()["y"] == [4]


def test_warmup_reaches_every_member(monkeypatch):
    warmed, warmup = [], tb.Predictor.warmup
    monkeypatch.setattr(
        tb.Predictor, "warmup", lambda self, *a, **k: warmed.append((self, warmup(self, *a, **k)))
    )
    with tb.PredictorPool(DOUBLE, 3) as pool:
        pool.warmup(shapes={"x": [5]})
    assert len(set(warmed)) == 3


def test_each_stream_of_a_model_with_state_starts_afresh(device):
    def stream(step):
        return lambda predictor: [predictor.predict(x(step))["y"].item() for _ in range(3)]

    with tb.PredictorPool(tb.Config(RUNNING_SUM, device=device, state={"next": "s"}), 2) as pool:
        futures = {step: pool.submit_call(stream(step)) for step in range(1, 20)}
        with pool.acquire() as predictor:
            assert stream(100)(predictor) == [-100, -200, -300]
        for step, future in futures.items():
            assert future.result() == [-step, -2 * step, -3 * step]


def test_separate_requests_to_a_model_with_state_are_refused():
    with tb.PredictorPool(tb.Config(RUNNING_SUM, state={"next": "s"}), 2) as pool:
        for call in (pool.submit, pool.predict, lambda request: pool.map([request])):
            with pytest.raises(tb.UsageError, match=r"has state.*pool\.acquire"):
                call(x(1))
