"""Our messages are not generated from Triton's files, so compare each field with theirs."""

import pytest
from tritonclient.grpc import model_config_pb2, service_pb2

from tensorbind.serving.protocol.descriptors import message_class
from tensorbind.serving.protocol.schema import METHODS


def assert_same_on_the_wire(ours, theirs):
    if theirs.file is model_config_pb2.DESCRIPTOR:  # Any of these may be in a config.pbtxt.
        assert sorted(ours.fields_by_name) == sorted(theirs.fields_by_name), theirs.full_name
    for field in ours.fields:
        other = theirs.fields_by_name[field.name]
        assert (field.number, field.type, field.is_repeated) == (
            other.number,
            other.type,
            other.is_repeated,
        ), other.full_name
        assert bool(field.containing_oneof) == bool(other.containing_oneof), other.full_name
        if field.enum_type:
            assert {v.name: v.number for v in field.enum_type.values} == {
                v.name: v.number for v in other.enum_type.values
            }
        if field.message_type:
            assert_same_on_the_wire(field.message_type, other.message_type)


@pytest.mark.parametrize("method", [*METHODS, "ModelStreamInfer"])
def test_messages_match_tritons(method):
    theirs = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name[method]
    for message in (theirs.input_type, theirs.output_type):
        assert_same_on_the_wire(message_class(message.name).DESCRIPTOR, message)
