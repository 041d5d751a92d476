"""Have Paddle write a program for each operator of the table: `python cases.py FOLDER`.

FOLDER/cases.json has the cases. Paddle 2 writes .pdmodel programs, and Paddle 3 .json ones. Beside
program N, N.counts says how many outputs each case has.
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import static
from paddle.base import core, framework

IS_JSON = paddle.__version__ >= "3"


def tensor(given):
    if given["stored"] is not None:
        return paddle.assign(np.array(given["stored"], given["element"]))
    made = static.data(given["name"], given["shape"], given["element"], lod_level=given["levels"])
    if not given["is_array"]:
        return made
    return paddle.tensor.create_array(given["element"], [made, made + made])


def argument(given):
    if given["tensors"] is not None:
        return list(map(tensor, given["tensors"]))
    if given["name"].endswith("dtype") and IS_JSON:
        return (
            framework.convert_np_dtype_to_dtype_(given["value"])
            if given["value"]
            else core.DataType.UNDEFINED
        )
    if given["name"].endswith("dtype"):
        return int(framework.convert_np_dtype_to_dtype_(given["value"])) if given["value"] else -1
    return core.CPUPlace() if given["name"] == "place" else given["value"]


def in_paddle_3(operator, case):
    values = []
    for given in case:
        value = argument(given)
        is_one = given["tensors"] and len(value) == 1 and not (given["is_input"] and given["is_list"])
        values.append(value[0] if is_one else value)
        if given["name"] == "dropout_state_in":
            values[-1] = paddle.zeros([1], "uint8")
    block = static.default_main_program().global_block()
    if operator["kind"] in ("argmax", "argmin"):  # Their functions flatten where there is no axis.
        x, axis, keeps, flattens, _ = values
        values = [x, None if flattens else axis, keeps, case[-1]["value"]]
    getattr(paddle._C_ops, operator["kind"])(*values)
    made = next(
        each
        for each in reversed(block.ops)
        if each.name().rstrip("_") == f"pd_op.{operator['kind']}".rstrip("_")
    )
    results = [made.result(at) for at, slot in enumerate(operator["outputs"]) if slot != "-"]
    return [
        part
        for each in results
        for part in (each.first_use().owner().results() if each.is_combine() else [each])
    ]


def count_of(kind, slot, inputs, attributes):
    """How many variables an output that is a list has."""
    if kind == "split":
        return attributes["num"] or len(attributes["sections"])
    if kind in ("unstack", "unbind"):
        return inputs["X"][0].shape[attributes["axis"]]
    if kind == "distribute_fpn_proposals":
        return attributes["max_level"] - attributes["min_level"] + 1
    return len(inputs["PreState" if slot == "State" else "X"])


def in_paddle_2(operator, case):
    kind, inputs, attributes = operator["kind"], {}, {}
    for given in case:
        value = argument(given)
        if given["tensors"] is not None and given["is_input"]:
            inputs[given["former"]] = value
        elif given["tensors"] is not None:
            slot = given["slots"][0 if len(value) > 1 else -1]
            inputs[slot] = value
            count = len(value) if len(value) > 1 else int(np.prod(value[0].shape))
            count *= kind != "reshape2"
            attributes[given["former"]] = [-1] * count if given["is_list"] else given["default"] or 0
        elif value is not None:
            attributes[given["former"]] = value
    if kind == "cast":
        attributes["in_dtype"] = int(inputs["X"][0].dtype)
    if kind == "reduce_sum" and attributes["out_dtype"] != -1:
        attributes["in_dtype"] = int(inputs["X"][0].dtype)
    if kind == "set_value":
        attributes = {name: value for name, value in attributes.items() if not name.endswith("_values")}
    block, proto = (
        static.default_main_program().global_block(),
        framework.OpProtoHolder.instance().get_op_proto(kind),
    )
    outputs = {}
    for slot in proto.outputs:
        if (
            slot.name in operator["outputs"]
            or not (slot.dispensable or slot.duplicable)
            or slot.name == "DropoutState"
        ):
            count = count_of(kind, slot.name, inputs, attributes) if slot.duplicable else 1
            element = next(iter(inputs.values()))[0].dtype if inputs else "float32"
            outputs[slot.name] = [block.create_var(dtype=element) for _ in range(count)]
    if kind == "batch_norm":
        outputs |= {"MeanOut": inputs["Mean"], "VarianceOut": inputs["Variance"]}
    if kind == "write_to_array":
        outputs["Out"] = [paddle.tensor.create_array(inputs["X"][0].dtype)]
    block.append_op(type=kind, inputs=inputs, outputs=outputs, attrs=attributes)
    if kind == "shape":
        outputs["Out"][0].desc.set_dtype(core.VarDesc.VarType.INT32)
    return [variable for slot in operator["outputs"] if slot != "-" for variable in outputs[slot]]


def fetchable(result, kind):
    if kind == "create_array":
        return paddle.tensor.array_length(result)
    if kind in ("array_write_", "write_to_array"):
        return paddle.tensor.manipulation.tensor_array_to_tensor(result, 0)[0]
    return result


def write(operator, path):
    """The number of outputs of each case."""
    main, results = static.Program(), []
    with static.program_guard(main, static.Program()):
        for case in operator["cases"]:
            made = (in_paddle_3 if IS_JSON else in_paddle_2)(operator, case)
            results.append([fetchable(each, operator["kind"]) for each in made])
        fetched = [each for made in results for each in made]
        if IS_JSON:
            for column, each in enumerate(fetched):
                paddle._C_ops.fetch(each, f"out{column}", column)
            core.serialize_pir_program(main, str(path))
        else:
            names = [name for name, each in main.global_block().vars.items() if each.is_data]
            static.io.prepend_feed_ops(main, names)
            static.io.append_fetch_ops(main, [each.name for each in fetched])
            path.write_bytes(main.desc.serialize_to_string())
    return list(map(len, results))


folder = Path(sys.argv[1])
paddle.enable_static()
for number, operator in enumerate(json.loads((folder / "cases.json").read_text())):
    try:
        written = write(operator, folder / str(number))
    except Exception as error:
        written = f"{type(error).__name__}: {error}"
    (folder / f"{number}.counts").write_text(json.dumps(written))
