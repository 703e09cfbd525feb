"""The messages of pprof's profile.proto that memtrace reads and writes."""

import functools
from typing import Any

# Each field's number, name and type. A trailing * marks a repeated field.
_MESSAGES = {
    "ValueType": "1 type int64, 2 unit int64",
    "Sample": "1 location_id uint64*, 2 value int64*",
    "Mapping": "1 id uint64, 5 filename int64, 6 build_id int64, 7 has_functions bool",
    "Line": "1 function_id uint64, 2 line int64",
    "Location": "1 id uint64, 2 mapping_id uint64, 3 address uint64, 4 line Line*",
    "Function": "1 id uint64, 2 name int64, 4 filename int64",
    "Profile": (
        "1 sample_type ValueType*, 2 sample Sample*, 3 mapping Mapping*, 4 location Location*, "
        "5 function Function*, 6 string_table string*, 9 time_nanos int64, 10 duration_nanos int64"
    ),
}


@functools.cache
def profile_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="profile.proto", package="pprof", syntax="proto3"
    )
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, kind in map(str.split, fields.split(", ")):
            label = kinds.LABEL_REPEATED if kind.endswith("*") else kinds.LABEL_OPTIONAL
            field, kind = (
                message.field.add(name=name, number=int(number), label=label),
                kind.rstrip("*"),
            )
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".pprof.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("pprof.Profile"))
