"""Input files as people really save them."""

import json
import os
import pickle
import threading
import tracemalloc
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import tensorbind as tb
from tensorbind.tools import Inputs, run_model
from tensorbind.tools.files import reading
from tests.tools import zoo
from tests.tools.zoo import X

ROWS = json.dumps(X.tolist())


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(argument, declared="float[n, 4]", shapes=()):
    config = tb.Config(zoo.identity(declared), threads=1)
    return run_model(config, Inputs.parse([argument], shapes, None)).arrays["y"]


def written(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npy", lambda file: np.save(file, X.astype(np.float64))),
        ("a.npy", lambda file: np.save(file, X.astype(">f4"))),
        ("a.npy", lambda file: np.save(file, np.asfortranarray(X))),
        ("a.dat", lambda file: np.save(file, X)),
        ("a.npy", lambda file: np.savez(file, x=X)),
        ("a.npz", lambda file: np.savez(file, X)),
        ("a.npz", lambda file: np.savez_compressed(file, images=X)),
        ("a.txt", lambda file: np.savetxt(file, X, header="a b c d")),
        ("a.csv", lambda file: np.savetxt(file, X, delimiter=",")),
        ("a.bin", lambda file: X.tofile(file)),
        ("input_0.pb", lambda file: onnx.save_tensor(onnx.numpy_helper.from_array(X), file)),
    ],
)
def test_what_numpy_and_onnx_write(name, save):
    with Path(name).open("wb") as file:
        save(file)
    assert_array_equal(read(name), X, strict=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", ROWS.encode("utf-8-sig")),
        ("a.txt", "".join("\t".join(map(str, row)) + "\r\n" for row in X.tolist()).encode("utf-16")),
        ("a.JSON", f'{{\r\n"x": {ROWS}\r\n}}'.encode("utf-16")),
        ("a.csv", "\ufeffa,b,c,d\r\n1.5,-2,3,0.25\r\n4,5,6.125,7\r\n,,,\r\n\r\n"),
        ("a.csv", "1.5, -2, 3, .25,\r4, 5, 6.125, 7,"),
        ("a.csv", "sep=;\na;b;c;d\n1,5;\N{MINUS SIGN}2;3;0,25\n4;5;6,125;7\n"),
        ("a.csv", '"1.5","-2","3","2.5E-01"\n"4","5","6.125","+7"\n'),
        ("a.csv", ",0,1,2,3\n0,1.5,-2,3,0.25\n1,4,5,6.125,7\n"),
        ("a.csv", ",a,b,c,d\nfirst,1.5,-2,3,0.25\nsecond,4,5,6.125,7\n"),
        ("a.csv", "Sales, by region\n\na;b;c;d\n1,5;-2;3;0,25\n4;5;6,125;7\n"),
        ("a.csv", "Report,,,\n,,,\na,b,c,d\n1.5,-2,3,0.25\n# Checked.\n\n4,5,6.125,7\n"),
        ("a.tsv", "1.5\t-2\t3\t0.25\n4\t5\t6.125\t7\n"),
    ],
)
def test_what_editors_spreadsheets_and_pandas_write(name, content):
    assert_array_equal(read(written(name, content)), X, strict=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npy", "", "is empty"),
        ("a.npy", ROWS, "not a NumPy file"),
        ("a.npy", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.npy", b"\x93NUMPY\x01\x00\x10\x00{'descr': (((((\n", "damaged"),
        ("a.npz", b"PK\x03\x04 and no more", "damaged"),
        ("a.png", b"\x89PNG\r\n", "is a picture"),
        ("a.xyz", "1 2 3 4", "no format"),
        ("a.pb", "junk", "TensorProto"),
        ("a.bin", b"\0" * 7, "7 bytes"),
        ("a.bin", b"\0" * 20, "--shape x="),
        ("a.json", "[" * 100_000, "nests too deeply"),
        ("a.json", "[" * 100 + "]" * 100, "Input 'x'"),
        ("a.json", '{"x": [[1, 2, 3, 4]], "x": [[5, 6, 7, 8]]}', "'x' occurs twice"),
        ("a.json", '{"x": [[1, 2, 3, 4]], "label": 3}', "holds 'label', which is no input"),
        ("a.json", '[["1", "2", "3", "4"]]', "takes an array of numbers"),
        ("a.json", "[[1e99, 2, 3, 4]]", "cannot hold"),
        ("a.csv", "a,b,c,d\n", "no rows"),
        ("a.csv", "1,2,3,4\n5,6,7\n", "line 2: 3 values, but line 1 has 4"),
        ("a.csv", "1,2,3,4\n5,,7,8\n", "line 2, column 2: '' is not a number"),
        ("a.csv", "1,2,x,4\n5,6,7,8\n", "line 1, column 3"),
        ("a.csv", "1,2,3,4\n#DIV/0!,6,7,8\n", "line 2, column 1: '#DIV/0!'"),
        ("a.csv", "1.5kg\n2\n3\n4\n5\n", "line 1, column 1: '1.5kg'"),
        ("a.csv", "NA,NA,NA,NA\n5,6,7,8\n", "line 1, column 1"),
        ("a.csv", "0,1,2,3\n1.5,2.0,3.0,4.0\n", "column numbers that pandas writes"),
        ("a.csv", "v\n1,200\n12,050.5\n", "line 3: '12,050.5' may be several values"),
        ("a.txt", "1 000 000 000\n", "line 1: .* separators of thousands"),
        ("a.csv", "1,234;2;3;4\n", "decimals or thousands"),
        ("a.csv", "5;1.200;1;1\n4;2.300;1;1\n6;17;1;1\n", "point in '1.200' may mark decimals or thousands"),
        ("a.tsv", "5\t1.200\t1\t1\n6\t17\t1\t1\n", "decimals or thousands"),
        ("a.csv", "1.250,5;2;3;4\n", "line 1, column 1: '1.250,5' has separators of thousands"),
        ("a.csv", '1,2,3,4\n1,"1,250.5",3,4\n', "line 2, column 2: '1,250.5' has separators"),
        ("a.csv", 'v\n1.5\n""\n3.5\n4\n', "line 3, column 1: '' is not a number"),
        ("a.csv", "v\n1.5\n\n3.5\n4\n5\n", "line 3: the empty row may be spacing or missing values"),
        ("a.csv", "1,2,3,4\n,,,\n5,6,7,8\n", "line 2: the empty row"),
        ("a.csv", "a,b,c,d,e\n1,2,3,4,\n", "line 2: 4 values, but line 1 has 5"),
        ("a.csv", "a,b\n1,5,2,5\n", "decimal commas or an index"),
        ("a.csv", "1.234;2,5;3;4\n", "has a point"),
        ("a.csv", "é,b,c,d\n1,2,3,4".encode("cp1252"), "Save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_damaged_or_ambiguous_is_named(name, content, message):
    with pytest.raises(tb.TensorbindError, match=message):
        read(written(name, content))


class Trap:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def torch_archive(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Trap()))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npy", lambda file: np.save(file, np.array([Trap()]))),
        ("a.npz", lambda file: np.savez(file, x=np.array([Trap()]))),
        ("a.npy", lambda file: pickle.dump(Trap(), file)),
        ("a.pkl", lambda file: pickle.dump(Trap(), file, 2)),
        ("a.pt", torch_archive),
    ],
)
def test_a_pickle_is_never_read(name, save):
    with Path(name).open("wb") as file:
        save(file)
    with pytest.raises(tb.TensorbindError, match="pickle"):
        read(name)
    assert not Path("unpickled").exists()


def test_a_cut_file_and_an_absurd_header_are_refused():
    np.save("a.npy", X)
    whole = Path("a.npy").read_bytes()
    for content in (whole[:-1], whole.replace(b"(2, 4), }" + b" " * 15, b"(2000000000000000, 4), }")):
        with pytest.raises(tb.TensorbindError, match="damaged or cut short"):
            read(written("a.npy", content))


def test_the_limits_of_size_hold(monkeypatch):
    monkeypatch.setattr(reading, "MAX_TEXT_BYTES", 10)
    monkeypatch.setattr(reading, "MAX_UNPACKED_BYTES", 10)
    np.savez_compressed("a.npz", X)
    for name in (written("a.json", ROWS), "a.npz"):
        with pytest.raises(tb.TensorbindError, match="over the limit"):
            read(name)


def test_integer_pixels_are_not_taken_for_floats():
    np.save("a.npy", np.ones((1, 4), np.uint8))
    with pytest.raises(tb.TensorbindError, match="normalising"):
        read("a.npy")


def test_one_array_is_picked_from_a_file_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.savez("a.npz", x=X, labels=[1, 2])
    assert_array_equal(read("x=~/a.npz"), X)


@pytest.mark.parametrize(
    ("content", "declared", "shapes", "expected"),
    [
        (f"{2**62 + 1}\n7\n", "int64[n]", [], [2**62 + 1, 7]),
        ("1.000e+00 2.000e+00", "int64[n]", [], [1, 2]),
        ('Report\n""\nv\n1.5\n2\n', "float[n]", [], [1.5, 2]),
        ("1\n2\n3\n", "float[n, 3]", [], [[1, 2, 3]]),
        ("16000\n", "int64", [], 16000),
        ("TRUE,false", "bool[1, 2]", [], [[True, False]]),
        ("1,2,3,4\n5,6,7,8", "float[n, 2, 2]", [], [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]),
        ("1 2 3 4", "float[a, b, c]", ["2x1x2"], [[[1, 2]], [[3, 4]]]),
    ],
)
def test_a_table_takes_the_type_and_rank_of_the_input(content, declared, shapes, expected):
    assert read(written("a.txt", content), declared, shapes).tolist() == expected


@pytest.mark.parametrize(
    ("literal", "declared", "expected"),
    [
        ("x=16000", "int64", 16000),
        ("x=-1e-1", "double", -0.1),
        ("x=true", "bool", True),
        ('["a=b"]', "string[1]", ["a=b"]),
    ],
)
def test_a_value_can_be_typed_in_place(literal, declared, expected):
    assert read(literal, declared).tolist() == expected


def test_thousands_are_named_for_an_input_of_integers_too():
    with pytest.raises(tb.TensorbindError, match="decimals or thousands"):
        read(written("a.csv", "5;1.200\n6;17\n"), "int64[n, 2]")


@pytest.mark.parametrize(
    ("name", "content", "declared", "expected"),
    [
        (
            "a.csv",
            '"good, film"\n"two\nlines"\nplain\n""\n\n',
            "string[n]",
            ["good, film", "two\nlines", "plain", ""],
        ),
        ("a.csv", 'good, film\n6" nail\n', "string[n]", ["good, film", '6" nail']),
        ("a.txt", '"Well," she said\n', "string[n]", ['"Well," she said']),
        ("a.csv", 'a;"b;c"\n007;\n', "string[n, 2]", [["a", "b;c"], ["007", ""]]),
    ],
)
def test_strings_follow_the_quotes_of_csv(name, content, declared, expected):
    assert read(written(name, content), declared).tolist() == expected


@pytest.mark.parametrize("content", ['"never closed\nb\n', '"Well," she said\n', '"a","b"\n'])
def test_strings_that_are_no_csv_of_one_column_are_refused(content):
    with pytest.raises(tb.TensorbindError, match=r"line \d: .* In a \.txt file"):
        read(written("a.csv", content), "string[n]")


WORDS = ["a, b", 'say "hi"', "=1+1", "'=quoted", "'tis", "", " é\r\n", "# no comment", "-1", "sep=;"]


@pytest.mark.parametrize(
    ("declared", "values"),
    [
        ("string[n]", np.array(WORDS)),
        ("string[n, 2]", np.array(WORDS).reshape(-1, 2)),
        ("float[n, 3]", np.float32([[np.nan, np.inf, -np.inf], [0.1, 1e-40, 3e38]])),
        ("float[n, 2]", np.float32([[0, 1], [1.125, 2.375]])),
        ("double[n]", np.array([1.234, np.nan, 17])),
        ("int64[n, 2]", np.array([[0, 1], [-(2**63), 2**63 - 1]])),
        ("uint64[n]", np.array([2**64 - 1], np.uint64)),
        ("bool[n]", np.array([True, False])),
    ],
)
def test_its_own_csv_is_read_back(declared, values):
    run_model(tb.Config(zoo.identity(declared)), {"x": values}, output="out.csv")
    assert_array_equal(read("out.csv", declared), values)
    assert '"=' not in Path("out.csv").read_text("utf-8")


@pytest.mark.parametrize(
    ("dtype", "row", "count"),
    [("int64", "1,2,3,4\n", 250_000), ("float32", "1,", 500_000), ("float64", "1,5;2\n", 80_000)],
)
@pytest.mark.slow
def test_reading_a_table_takes_under_five_times_its_size(dtype, row, count):
    table = reading.read_arrays(written("a.csv", row * count))[None]
    tracemalloc.start()
    try:
        values = table.numbers(tb.DataType.of(dtype), "x")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert values.size % count == 0
    assert values.nbytes <= peak < 5 * len(row) * count


@pytest.mark.parametrize("start", [b"1,2,3,4\n", b"[[1,", b"\x93NUMPY"])
def test_an_endless_pipe_is_refused_at_the_limit(start, monkeypatch):
    monkeypatch.setattr(reading, "MAX_TEXT_BYTES", 1 << 20)
    monkeypatch.setattr(reading, "MAX_PIPED_BYTES", 1 << 20)
    os.mkfifo("pipe")

    def write():
        with suppress(BrokenPipeError), Path("pipe").open("wb", buffering=0) as pipe:
            while True:
                pipe.write(start * 1000)

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    with pytest.raises(tb.TensorbindError, match="over the limit"):
        read("pipe")
    writer.join()
