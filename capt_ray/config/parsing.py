"""YAML loading, the types of option values, and the base class that parses and validates options."""

import codecs
import difflib
import inspect
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import date
from fractions import Fraction
from typing import IO, Annotated, Any, ClassVar, Literal, Self, get_origin

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from capt_ray.errors import InputError
from capt_ray.plugins import is_import_path

AUTO = "auto"
# Options of type `Literal` are case-insensitive too.
CASE_INSENSITIVE_OPTIONS = ("criterion", "replay_criterion", "recommender", "metric", "format")
PERIODS = ("day", "week", "month", "quarter", "year")


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects duplicate keys, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        for key, count in Counter(str(key.value) for key, _ in node.value).items():
            if count > 1:
                raise yaml.YAMLError(f"key {key!r} occurs {count} times")
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | IO[bytes]) -> Any:
    try:
        return yaml.load(text, _UniqueKeyLoader)
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    except yaml.YAMLError as error:
        raise ValueError(f"is not valid YAML: {' '.join(str(error).split())}") from None


def apply_nested_override(mapping: object, dotted_key: str, yaml_value: str) -> dict[str, Any]:
    """Return a copy of `mapping` with `dotted_key` set, for overrides such as `search.delta.low=0.1`."""
    parsed = parse_yaml(mapping) if isinstance(mapping, str) else mapping
    entries = parsed if isinstance(parsed, dict) else {}
    key, _, nested_key = dotted_key.partition(".")
    if nested_key:
        return entries | {key: apply_nested_override(entries.get(key), nested_key, yaml_value)}
    return entries | {key: parse_yaml(yaml_value)}


def split_commas(value: object) -> object:
    """Split a string into its non-empty comma-separated elements. Return any other value unchanged."""
    if not isinstance(value, str):
        return value
    return [element.strip() for element in value.split(",") if element.strip()]


def _convert_path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_budget(value: object) -> int | float:
    """Return a fraction as a float and a row count as an int."""
    text = str(value).strip()
    if text == "1":
        raise ValueError("ambiguous: write 1.0 or 100% to select every row")
    if re.fullmatch(r"\d+", text) and int(text) > 1:
        return int(text)
    if re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-\d{1,2})? ?%?", text):
        fraction = Fraction(text.rstrip(" %")) / (100 if text.endswith("%") else 1)
        if 0 < fraction <= 1:
            return float(fraction)
    raise ValueError("must be a fraction in (0, 1.0], such as 0.3 or 30%, or an integer row count")


def _parse_budget_or_auto(value: object) -> int | float | str:
    return AUTO if str(value).strip().lower() == AUTO else _parse_budget(value)


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _validate_text(value: object) -> object:
    if isinstance(value, str) and not value.strip():
        raise ValueError("is empty")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise ValueError("is not UTF-8 text")
    return value


def _parse_ids(value: object) -> object:
    """Return a list of id strings. Commas are not split here, since an id in the catalogue may contain one."""
    item_ids = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [str(item_id) for item_id in item_ids if item_id is not None]


def _parse_mapping(value: object) -> dict[str, Any]:
    """Parse a mapping, which on the command line is a string in YAML syntax."""
    mapping = parse_yaml(value) if isinstance(value, str) else value
    if not isinstance(mapping, Mapping):
        raise ValueError("must be a YAML mapping, either inline as in {budget: [0.1, 0.3]} or on indented lines")
    return {str(key).replace("-", "_"): entry for key, entry in mapping.items()}


def _normalize_search_space(search: dict[str, Any]) -> dict[str, Any]:
    """Drop null dimensions and wrap scalars in lists, so that an override can remove or pin a file's dimension."""
    dimensions = {name: values for name, values in search.items() if values is not None}
    if not dimensions:
        raise ValueError("has no search dimensions; try {budget: [0.1, 0.3]}")
    return {
        name: values if isinstance(values, list | tuple | Mapping) else [values] for name, values in dimensions.items()
    }


def _parse_column_mapping(value: object) -> dict[str, str]:
    """Parse a mapping or `time=Date,title=Film`. An empty column name means that the field has no column."""
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        pairs = [pair.partition("=") for pair in re.split(r",(?=[^,=]+=)", value)]
        if not all(separator for _, separator, _ in pairs):
            raise ValueError("must have the form time=Date,title=Film")
        value = {field: column for field, _, column in pairs}
    return {
        field.strip().lower(): "" if column is None else str(column).strip()
        for field, column in _parse_mapping(value).items()
    }


def _parse_delimiter(value: str) -> str:
    delimiter = "\t" if value.lower() in ("tab", r"\t") else value
    if not delimiter or re.search('["\r\n]', delimiter):
        raise ValueError("must be tab, or one or more characters other than a quote or a line break")
    return delimiter


def _parse_encoding(value: str) -> str:
    try:
        name = io.TextIOWrapper(io.BytesIO(), encoding=codecs.lookup(value).name).encoding
    except LookupError:
        raise ValueError("must be a text encoding, such as latin-1, cp1252 or utf-16") from None
    return "utf-8-sig" if name == "utf-8" else name


def _split_names(value: object) -> object:
    """Split a string at commas. An empty name keeps its position, so that a column can stay unnamed."""
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _parse_phases(value: object) -> int | str | list[str]:
    """Return a period name, a phase count, or sorted ISO dates."""
    text = str(value).strip().lower()
    if text in PERIODS:
        return text
    if text.isdecimal() and int(text):
        return int(text)
    try:
        return sorted({date.fromisoformat(str(start_date)).isoformat() for start_date in _parse_list(value)})
    except ValueError:
        raise ValueError(
            f"must be a number of phases, one of {', '.join(PERIODS)}, or dates such as 2024-03-01,2024-09-01"
        ) from None


def _parse_list(value: object) -> list[Any]:
    """Return a non-empty list from a sequence, a scalar, or a string such as `1,2` or `[1, 2]`."""
    parsed = split_commas(value.strip("[] ")) if isinstance(value, str) else value
    elements = list(parsed) if isinstance(parsed, list | tuple | range) else [parsed]
    if not elements:
        raise ValueError("is empty")
    return elements


def _drop_duplicates(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def _parse_methods(value: object) -> dict[str, dict[str, Any]]:
    """Return the option overrides by method name. A bare name has no overrides."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = parse_yaml(value)
    entries = [value] if isinstance(value, Mapping) else _parse_list(value)
    methods: dict[str, Any] = {}
    for entry in entries:
        if isinstance(entry, Mapping):
            methods |= {str(name): overrides for name, overrides in entry.items()}
        else:
            methods[str(entry)] = None
    for name in methods:
        if not re.fullmatch(r"[^\W_][\w .,:=%+/-]{0,59}", name):
            raise ValueError(f"name {name!r} must consist of up to 60 letters, digits, spaces and .,:=%+/-")
    if not methods:
        raise ValueError("is empty")
    return {name: {} if overrides is None else _parse_mapping(overrides) for name, overrides in methods.items()}


def _parse_percentage(value: object) -> object:
    return float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else _reject_boolean(value)


PathString = Annotated[str, BeforeValidator(_convert_path), AfterValidator(_validate_text)]
# A path, an Arrow table, a pandas frame or a Ray dataset; the type is validated when the input is opened.
RowsInput = Annotated[Any, BeforeValidator(_convert_path), AfterValidator(_validate_text)]
PositiveInt = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=1)]
PositiveFloat = Annotated[float, BeforeValidator(_reject_boolean), Field(gt=0)]
NonNegativeInt = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=0)]
NonNegativeFloat = Annotated[float, BeforeValidator(_reject_boolean), Field(ge=0)]
PositiveFraction = Annotated[PositiveFloat, Field(le=1)]
Seed = Annotated[NonNegativeInt, Field(lt=2**32)]
Budget = Annotated[int | float, BeforeValidator(_parse_budget)]
BudgetOrAuto = Annotated[Any, BeforeValidator(_parse_budget_or_auto)]
Percentage = Annotated[float, BeforeValidator(_parse_percentage), Field(ge=0, lt=1)]
IdList = Annotated[list[str], BeforeValidator(_parse_ids)]
Conversation = Annotated[str | list[dict[str, Any]], BeforeValidator(_validate_text)]
OptionMapping = Annotated[dict[str, Any], BeforeValidator(_parse_mapping)]
SearchSpace = Annotated[OptionMapping, AfterValidator(_normalize_search_space)]
ColumnMapping = Annotated[dict[str, str], BeforeValidator(_parse_column_mapping)]
NameList = Annotated[list[str], BeforeValidator(_split_names)]
Delimiter = Annotated[str, AfterValidator(_parse_delimiter)]
Encoding = Annotated[str, AfterValidator(_parse_encoding)]
BudgetList = Annotated[list[BudgetOrAuto], BeforeValidator(_parse_list), AfterValidator(_drop_duplicates)]
NonNegativeIntList = Annotated[list[Seed], BeforeValidator(_parse_list), AfterValidator(_drop_duplicates)]
MethodMapping = Annotated[dict[str, dict[str, Any]], BeforeValidator(_parse_methods)]
PhaseSpec = Annotated[int | str | list[str], BeforeValidator(_parse_phases)]


class BaseOptions(BaseModel):
    """Base class of the option groups and command configs. Instances are immutable."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    leading_options: ClassVar[tuple[str, ...]] = ()
    """The options that a command lists first, and that its Python function may also accept by position."""
    positional_options: ClassVar[tuple[str, ...]] = ()
    """The options that are positional arguments on the command line."""
    accepts_config_file: ClassVar[bool] = False
    """Whether a YAML file may supply the options, including the required ones."""
    heading: ClassVar[str] = "inputs and outputs"
    """The section of `--help` for the options that this class introduces. It is not inherited."""

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Validate `values`, and raise `InputError` for the first unknown, missing or invalid option."""
        for name in values:
            cls.validate_option_name(str(name))
        try:
            return cls.model_validate({name: cls._normalize_case(name, value) for name, value in values.items()})
        except ValidationError as error:
            raise InputError(_format_validation_error(error.errors()[0])) from None

    @classmethod
    def _normalize_case(cls, name: str, value: object) -> object:
        is_case_insensitive = (
            name in CASE_INSENSITIVE_OPTIONS or get_origin(cls.model_fields[name].annotation) is Literal
        )
        if is_case_insensitive and isinstance(value, str) and not is_import_path(value):
            return value.lower()
        return value

    @classmethod
    def validate_option_name(cls, name: str) -> None:
        if name not in cls.model_fields:
            suggestions = difflib.get_close_matches(name, cls.model_fields, n=1)
            hint = f"; did you mean {suggestions[0]!r}?" if suggestions else ""
            raise InputError(f"unknown option {name!r}{hint}")

    @classmethod
    def get_ordered_fields(cls) -> dict[str, FieldInfo]:
        """Return the fields in display order: `leading_options`, those that `cls` declares, then inherited ones."""
        declared_names = (name for base in cls.__mro__ for name in inspect.get_annotations(base))
        names = (*cls.leading_options, *declared_names)
        return {name: cls.model_fields[name] for name in names if name in cls.model_fields}

    @classmethod
    def group_by_heading(cls) -> dict[str, dict[str, FieldInfo]]:
        """Return the options by `heading`, with inputs and outputs first."""
        groups: dict[str, dict[str, FieldInfo]] = {BaseOptions.heading: {}}
        for name, field in cls.get_ordered_fields().items():
            declaring_class = next(base for base in reversed(cls.__mro__) if name in inspect.get_annotations(base))
            if name in cls.leading_options:
                heading = BaseOptions.heading
            else:
                heading = vars(declaring_class).get("heading", BaseOptions.heading)
            groups.setdefault(heading, {})[name] = field
        return groups

    def get_values(self, *groups: type["BaseOptions"]) -> dict[str, Any]:
        """Return this instance's values of the options that `groups` declare."""
        return {name: getattr(self, name) for group in groups for name in group.model_fields}


def describe_option(field: FieldInfo) -> str:
    """Return the description of `field` and its default, on one line."""
    default = "" if field.is_required() or field.default in (None, [], {}) else f" Default: {field.default}."
    return " ".join(f"{field.description}{default}".split())


def _format_validation_error(error: Mapping[str, Any]) -> str:
    reason: str = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return reason
    name = error["loc"][0]
    if error["type"] == "missing":
        return f"option {name!r} is required"
    return f"{name}={error['input']!r:.80}: {reason[0].lower()}{reason[1:]}"
