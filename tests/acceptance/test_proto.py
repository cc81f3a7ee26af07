"""`proto/` changes only compatibly: whatever the baseline lists is still there, under the same name, number and type.

Additions pass. Run this file with Python before a release, to add them to the baseline.
"""

import shutil
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field

from wire import PROTO, compile_protos

BASELINE = Path(__file__).with_name("proto_baseline.txt")


def message_promises(scope, message):
    name = f"{scope}.{message.name}"
    yield f"message {name}"
    for field in message.field:
        kind = field.type_name.lstrip(".") or Field.Type.Name(field.type).removeprefix("TYPE_").lower()
        label = ("optional" if field.proto3_optional else "repeated" if field.label == Field.LABEL_REPEATED
                 else f"in {message.oneof_decl[field.oneof_index].name}" if field.HasField("oneof_index") else "single")
        yield f"field {name}.{field.name} = {field.number}: {kind}, {label}"
    yield from type_promises(name, message.nested_type, message.enum_type)


def type_promises(scope, messages, enums):
    for message in messages:
        yield from message_promises(scope, message)
    yield from (f"value {scope}.{enum.name}.{value.name} = {value.number}" for enum in enums for value in enum.value)


def file_promises(file):
    yield from (f"option {file.name} {option.name} = {value}" for option, value in file.options.ListFields())
    yield from type_promises(file.package, file.message_type, file.enum_type)
    for service in file.service:
        for method in service.method:
            request = "stream " * method.client_streaming + method.input_type.lstrip(".")
            reply = "stream " * method.server_streaming + method.output_type.lstrip(".")
            yield f"rpc {file.package}.{service.name}.{method.name}: {request} -> {reply}"


def promises(root):
    """One line for each thing that generated code, a peer or a stored log relies on."""
    return {line for file in compile_protos(root) for line in file_promises(file)}


def broken_promises(root):
    return sorted(set(BASELINE.read_text().splitlines()) - promises(root))


def test_nothing_in_the_baseline_has_changed():
    assert broken_promises(PROTO) == []


@pytest.mark.parametrize("old, new, broken", [
    ("  bool all_or_nothing = 6;\n", "", "WriteRequest.all_or_nothing"),
    ("all_or_nothing = 6", "all_or_nothing = 60", "WriteRequest.all_or_nothing"),
    ("bool all_or_nothing", "bool atomic", "WriteRequest.all_or_nothing"),
    ("sint64 int_value", "int64 int_value", "Value.int_value"),
    ("optional uint64 total", "uint64 total", "QueryResponse.total"),
    ("OP_STATUS_STALE = 5", "OP_STATUS_STALE = 50", "OP_STATUS_STALE"),
    ("(stream ScanResponse)", "(ScanResponse)", "Lockstep.Scan"),
    ('"io.lockstep.v1"', '"org.lockstep.v1"', "java_package"),
    ("bool all_or_nothing = 6;", "bool all_or_nothing = 6; bool added = 60;", None),
])
def test_the_check_tells_a_break_from_an_addition(tmp_path, old, new, broken):
    file = shutil.copytree(PROTO, tmp_path / "proto") / "lockstep/v1/lockstep.proto"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    assert [broken in line for line in broken_promises(tmp_path / "proto")] == ([True] if broken else [])


if __name__ == "__main__":
    BASELINE.write_text("\n".join(sorted(promises(PROTO).union(BASELINE.read_text().splitlines()))) + "\n")
