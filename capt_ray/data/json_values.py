"""Stores JSON values in Arrow columns without changing them.

Values get a native Arrow type where one represents them exactly. Any other position (objects whose keys differ, values
whose types differ) has the type `JSON`, which stores JSON text and whose `to_pylist` returns the decoded values.
Files use the canonical `arrow.json` type instead, which other libraries support.

A top-level field's metadata has flags that record what its type cannot, for `restore_records`.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, Self

import pyarrow as pa

from capt_ray.errors import InputError

# A struct allocates each of its leaves for every row, including the rows in which it is null.
MAX_STRUCT_LEAVES = 64
SCALAR_TYPES = {str: pa.string(), bool: pa.bool_(), float: pa.float64()}
# For a column that is in both a JSON file and a Parquet file.
WIDER_TYPES = {
    frozenset(pair): pair[1]
    for pair in [(pa.int32(), pa.int64()), (pa.float32(), pa.float64()), (pa.string(), pa.large_string())]
}
# NaN and Infinity are not JSON. Python writes them for the empty cells of a DataFrame.
DECODER = json.JSONDecoder(parse_constant=lambda _: None)
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=str)

# The key of the flags in a field's metadata, and the flags.
METADATA_KEY = b"capt_ray.json"
EXPLICIT_NULL = "explicit_null"  # some row has the key with the value null
INTEGRAL_FLOAT = "whole_float"  # some value is a float without a fractional part, such as 2.0
LARGE_INTEGER = "large_integer"  # some integer exceeds `MAX_EXACT_INTEGER` in magnitude
ABSENT = "absent"  # some row lacks the key
INTEGER = "integer"  # some value is an integer
VERBATIM = "verbatim"  # each cell is JSON text, and an Arrow null means that the key is absent
MAX_EXACT_INTEGER = 2**53  # in float64


class JsonScalar(pa.ExtensionScalar):
    def as_py(self, **_: Any) -> Any:
        text = self.value and self.value.as_py()
        try:
            return None if text is None else DECODER.decode(text)
        except (ValueError, RecursionError):
            raise InputError(f"a column of type JSON contains {text!r:.60}, which cannot be decoded") from None


class JsonType(pa.ExtensionType):
    def __init__(self) -> None:
        super().__init__(pa.string(), "capt_ray.json")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> Self:
        return cls()

    def __arrow_ext_scalar_class__(self) -> type[JsonScalar]:
        return JsonScalar

    def __hash__(self) -> int:
        return hash(self.extension_name)


JSON = JsonType()
pa.register_extension_type(JSON)


def dump_json(value: object) -> str:
    """Return standard JSON, in which a non-finite number is null."""
    try:
        return _ENCODER.encode(value)
    except ValueError:
        return _ENCODER.encode(DECODER.decode(json.dumps(value, default=str)))


def replace_surrogates(value: Any) -> Any:
    """Replace each unpaired surrogate, which UTF-8 cannot encode, with U+FFFD."""
    return DECODER.decode(re.sub("[\ud800-\udfff]", "\ufffd", dump_json(value)))


def is_json(data_type: pa.DataType) -> bool:
    return isinstance(data_type, JsonType | pa.JsonType)


def _is_list(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_list(data_type) or pa.types.is_large_list(data_type))


def contains_json(data_type: pa.DataType) -> bool:
    return any(map(is_json, _iterate_leaves(data_type)))


def _iterate_leaves(data_type: pa.DataType) -> Iterable[pa.DataType]:
    children = [data_type.field(index).type for index in range(data_type.num_fields)]
    return chain.from_iterable(map(_iterate_leaves, children)) if children else [data_type]


def map_leaves(data_type: pa.DataType, convert: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Apply `convert` to each type inside the lists and structs of `data_type`."""
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(map_leaves(field.type, convert)) for field in data_type])
    if _is_list(data_type):
        create_list = pa.list_ if pa.types.is_list(data_type) else pa.large_list
        return create_list(data_type.value_field.with_type(map_leaves(data_type.value_type, convert)))
    return convert(data_type)


def infer_type(values: Iterable[Any]) -> pa.DataType:
    """Return a type that represents all of `values` exactly, including the keys of each object and their order."""
    non_null_values = [value for value in values if value is not None]
    classes = set(map(type, non_null_values))
    if len(classes) != 1:
        return JSON if classes else pa.null()
    if classes == {list}:
        return pa.list_(_infer_child_type(chain.from_iterable(non_null_values)))
    if classes == {dict}:
        keys = list(non_null_values[0])
        if len(keys) > MAX_STRUCT_LEAVES or any(list(value) != keys for value in non_null_values):
            return JSON
        return _create_struct({key: _infer_child_type(value[key] for value in non_null_values) for key in keys})
    if classes == {int}:
        return pa.int64() if min(non_null_values) >= -(2**63) and max(non_null_values) < 2**63 else JSON
    return SCALAR_TYPES[type(non_null_values[0])] if classes <= SCALAR_TYPES.keys() else pa.infer_type(non_null_values)


def _infer_child_type(values: Iterable[Any]) -> pa.DataType:
    """Return `infer_type(values)`, with string instead of null.

    pyarrow 27 returns an invalid array when it casts a list that has the null type anywhere inside.
    """
    data_type = infer_type(values)
    return pa.string() if pa.types.is_null(data_type) else data_type


def _create_struct(types: dict[str, pa.DataType]) -> pa.DataType:
    leaf_count = sum(1 for data_type in types.values() for _ in _iterate_leaves(data_type))
    # Parquet cannot store a struct without fields.
    is_storable = 0 < leaf_count <= MAX_STRUCT_LEAVES and all(map(str.isprintable, types))
    return pa.struct(types) if is_storable else JSON


def _merge_types(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Return a type that represents the values of both types exactly."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if _is_list(first) and _is_list(second):
        return pa.list_(_merge_types(first.value_type, second.value_type))
    if pa.types.is_struct(first) and pa.types.is_struct(second) and first.names == second.names:
        return _create_struct({name: _merge_types(first[name].type, second[name].type) for name in first.names})
    return WIDER_TYPES.get(frozenset((first, second)), JSON)


def build_array(values: list[Any], data_type: pa.DataType) -> pa.Array:
    """Return `values` as an array of `data_type`, which must be able to represent them."""
    storage_type = replace_json_type(data_type, pa.string())
    encoded = list(map(_create_encoder(data_type), values)) if contains_json(data_type) else values
    try:
        storage = pa.array(encoded, storage_type)
    except UnicodeEncodeError:
        storage = pa.array(replace_surrogates(encoded), storage_type)
    return storage.cast(data_type)


def _create_encoder(data_type: pa.DataType) -> Callable[[Any], Any]:
    """Return a function that serialises the parts of a value at which `data_type` has `JSON`."""
    if not contains_json(data_type):
        return lambda value: value
    if is_json(data_type):
        return lambda value: None if value is None else dump_json(value)
    if _is_list(data_type):
        encode_element = _create_encoder(data_type.value_type)
        return lambda value: value and list(map(encode_element, value))
    encoders = {field.name: _create_encoder(field.type) for field in data_type}
    return lambda value: value and {name: encode(value[name]) for name, encode in encoders.items()}


def replace_json_type(data_type: pa.DataType, replacement: pa.DataType) -> pa.DataType:
    return map_leaves(data_type, lambda leaf: replacement if is_json(leaf) else leaf)


def cast_json(column: pa.ChunkedArray, json_type: pa.DataType) -> pa.ChunkedArray:
    """Convert between `JSON` and `arrow.json`, at any depth. Arrow casts between extension types only by storage."""
    if (target := replace_json_type(column.type, json_type)) == column.type:
        return column
    return column.cast(replace_json_type(target, pa.string())).cast(target)


def to_file_schema(schema: pa.Schema) -> pa.Schema:
    fields = [field.with_type(replace_json_type(field.type, pa.json_())) for field in schema]
    return pa.schema(fields, schema.metadata)


def to_file_table(table: pa.Table) -> pa.Table:
    return pa.table([cast_json(column, pa.json_()) for column in table.columns], schema=to_file_schema(table.schema))


def is_from_json(field: pa.Field) -> bool:
    return METADATA_KEY in (field.metadata or {}) or contains_json(field.type)


def _get_flags(field: pa.Field) -> set[str]:
    recorded = (field.metadata or {}).get(METADATA_KEY)
    return {EXPLICIT_NULL, INTEGRAL_FLOAT} if recorded is None else set(recorded.decode().split())


def _create_field(name: str, data_type: pa.DataType, flags: Iterable[str]) -> pa.Field:
    return pa.field(name, data_type, metadata={METADATA_KEY: " ".join(sorted(flags))})


def infer_field(name: str, values: list[Any]) -> pa.Field:
    """Return the field for key `name`, given the `values` of the rows that have that key."""
    classes = set(map(type, values))
    flags = {EXPLICIT_NULL} if type(None) in classes else set()
    if float in classes and any(type(value) is float and value.is_integer() for value in values):
        flags.add(INTEGRAL_FLOAT)
    if int in classes:
        flags.add(INTEGER)
    if int in classes and any(type(value) is int and abs(value) > MAX_EXACT_INTEGER for value in values):
        flags.add(LARGE_INTEGER)
    is_numeric = classes - {type(None)} == {int, float} and LARGE_INTEGER not in flags
    return _create_field(name, pa.float64() if is_numeric else infer_type(values), flags)


def merge_fields(first: pa.Field, second: pa.Field) -> pa.Field:
    flags = _get_flags(first) | _get_flags(second)
    if {first.type, second.type} == {pa.int64(), pa.float64()}:
        return _create_field(first.name, JSON if LARGE_INTEGER in flags else pa.float64(), flags)
    return _create_field(first.name, _merge_types(first.type, second.type), flags)


def mark_absent(field: pa.Field) -> pa.Field:
    """Record that some row lacks the key of `field`."""
    return _create_field(field.name, field.type, _get_flags(field) | {ABSENT}) if is_from_json(field) else field


def make_exact(field: pa.Field) -> pa.Field:
    """Return `field` with the type `JSON` if its native type would merge null with absent, or 2 with 2.0."""
    flags = _get_flags(field)
    if flags >= {EXPLICIT_NULL, ABSENT} or (flags >= {INTEGER, INTEGRAL_FLOAT} and pa.types.is_floating(field.type)):
        return _create_field(field.name, JSON, flags | {VERBATIM})
    return field


def is_verbatim(field: pa.Field) -> bool:
    return VERBATIM in _get_flags(field)


def build_column(records: Sequence[dict[str, Any]], key: str, field: pa.Field) -> pa.Array:
    """Return the values of `key` as a column of `field`."""
    if not is_verbatim(field):
        return build_array([record.get(key) for record in records], field.type)
    texts = [dump_json(record[key]) if key in record else None for record in records]
    return build_array(texts, pa.string()).cast(JSON)


def restore_records(table: pa.Table) -> list[dict[str, Any]]:
    """Return the rows without the keys that the input lacked, and with its integers as integers."""
    records: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for field, column in zip(table.schema, table.columns, strict=True):
        name = field.name
        flags = _get_flags(field)
        values = cast_json(column, JSON).to_pylist()
        if pa.types.is_floating(field.type) and INTEGRAL_FLOAT not in flags:
            values = [int(value) if value is not None and value.is_integer() else value for value in values]
        should_keep_nulls = EXPLICIT_NULL in flags and VERBATIM not in flags
        for record, value, is_valid in zip(records, values, column.is_valid().to_pylist(), strict=True):
            if is_valid or should_keep_nulls:
                record[name] = value
    return records
