"""The few fields of Paddle's ProgramDesc that tensorbind reads. Protobuf carries the others along."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# For each message, its fields as (name, number, type). A star marks a repeated field.
_MESSAGES = {
    "Program": [("blocks", 1, "*Block")],
    "Block": [("variables", 3, "*Variable"), ("operators", 4, "*Operator")],
    "Variable": [("name", 1, "string"), ("type", 2, "VariableType"), ("persistable", 3, "bool")],
    "VariableType": [("kind", 1, "int32"), ("dense", 3, "Dense"), ("array", 4, "Dense")],
    "Dense": [("tensor", 1, "Tensor"), ("lod_levels", 2, "int32")],
    "Tensor": [("element", 1, "int32"), ("sizes", 2, "*int64")],
    "Operator": [
        ("inputs", 1, "*Slot"),
        ("outputs", 2, "*Slot"),
        ("type", 3, "string"),
        ("attributes", 4, "*Attribute"),
    ],
    "Slot": [("name", 1, "string"), ("values", 2, "*string")],
    "Attribute": [
        ("name", 1, "string"),
        ("kind", 2, "int32"),
        ("integer", 3, "int32"),
        ("real", 4, "float"),
        ("text", 5, "bytes"),
        ("integers", 6, "*int32"),
        ("reals", 7, "*float"),
        ("texts", 8, "*bytes"),
        ("flag", 10, "bool"),
        ("flags", 11, "*bool"),
        ("block", 12, "int32"),
        ("long", 13, "int64"),
        ("blocks", 14, "*int32"),
        ("longs", 15, "*int64"),
        ("doubles", 16, "*double"),
        ("variable", 17, "string"),
        ("variables", 18, "*string"),
        ("double", 19, "double"),
        ("scalar", 20, "Scalar"),
        ("scalars", 21, "*Scalar"),
    ],
    "Scalar": [("kind", 1, "int32"), ("flag", 2, "bool"), ("long", 3, "int64"), ("double", 4, "double")],
}

# The field that holds an attribute's value, by the attribute's kind.
ATTRIBUTE_FIELDS = (
    *("integer", "real", "text", "integers", "reals", "texts", "flag", "flags", "block", "long", "blocks"),
    *("longs", "doubles", "variable", "variables", "double", "scalar", "scalars"),
)
DENSE_TENSOR, FEEDS, FETCHES, TENSOR_ARRAY = 7, 9, 10, 13
# Each element type by its number: its name, and its name in a .json program.
ELEMENTS = {
    0: ("bool", "0.t_bool"),
    1: ("int16", "0.t_i16"),
    2: ("int32", "0.t_i32"),
    3: ("int64", "0.t_i64"),
    4: ("float16", "0.t_f16"),
    5: ("float32", "0.t_f32"),
    6: ("float64", "0.t_f64"),
    20: ("uint8", "0.t_ui8"),
    21: ("int8", "0.t_i8"),
    22: ("bfloat16", "0.t_bf16"),
    23: ("complex64", "0.t_c64"),
    24: ("complex128", "0.t_c128"),
}
_NAMES = {key: name for number, (name, in_json) in ELEMENTS.items() for key in (number, in_json)}


def element_name(spelling: int | str) -> str:
    return _NAMES.get(spelling, str(spelling))


def _build() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="program.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, spelling in fields:
            kind = spelling.lstrip("*")
            label = field.LABEL_OPTIONAL if kind == spelling else field.LABEL_REPEATED
            added = message.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                added.type, added.type_name = field.TYPE_MESSAGE, kind
            else:
                added.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _build()
ProgramMessage: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Program"))
TensorMessage: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Tensor"))
