"""What pydantic and zod write for their ordinary types is enforced."""

import datetime
import json
import pathlib
import uuid
from enum import Enum
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton import InvalidRequestError
from support.walkers import Walker


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "pup"] = "dog"
    friend: "Pet | None" = None


class Size(Enum):
    SMALL, LARGE = "s", "l"


class Box(pydantic.BaseModel):
    boxes: "dict[Size, Box]" = {}


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
CatOrFlag = Annotated[
    Annotated[bool, pydantic.Tag("bool")] | Annotated[Cat, pydantic.Tag("dict")],
    pydantic.Discriminator(lambda value: type(value).__name__),
]
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    return Walker(tmp_path_factory.mktemp("chat"), "none", True)


def allows(walker, schema, value):
    return walker.allows(json.dumps(value, ensure_ascii=False), {"json_schema": schema})


@pytest.mark.parametrize(
    "annotation",
    [
        Pet,
        list[Pet],
        CatOrFlag,
        dict[Size, bool],
        Box,
        dict[Literal["a", "b"], Pet],
        dict[uuid.UUID, bool],
        dict[pydantic.constr(min_length=2, max_length=3), bool],
        pydantic.conint(ge=-(2**63), le=2**63 - 1),
        pydantic.conint(gt=-(2**63), lt=2**63),
        pydantic.conint(ge=10**18),
        pydantic.confloat(ge=-1e308, le=1e308),
    ],
    ids=lambda annotation: str(annotation)[:50],
)
def test_any_reply_is_one_that_pydantic_accepts(walker, annotation):
    model = pydantic.create_model("Model", value=(annotation, ...))
    replies = {walker.walk(seed, params={"json_schema": model.model_json_schema()})[0].text for seed in range(12)}
    assert len(replies) > 2
    for reply in replies:
        jsonschema.validate(json.loads(reply), model.model_json_schema())
        model.model_validate_json(reply)


@pytest.mark.parametrize(
    "annotation", [pathlib.Path, bytes, pydantic.SecretStr, pydantic.UUID4, pydantic.IPvAnyAddress, datetime.date]
)
def test_an_unknown_format_is_an_annotation(walker, annotation):
    schema = pydantic.TypeAdapter(annotation).json_schema()
    assert [allows(walker, schema, value) for value in ("a", 1)] == [annotation is not datetime.date, False]


def record(names):
    return {"type": "object", "propertyNames": {"type": "string", **names}, "additionalProperties": {"type": "null"}}


def text(pattern, **keywords):
    return {"type": "string", "pattern": pattern, **keywords}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record({}), [{}, {"any": None}], [{"any": 1}]),
        (record({"pattern": "^a+$"}), [{"aa": None}], [{"ab": None}, {"a": 1}]),
        (record({"format": "date"}), [{"2024-02-29": None}], [{"2024-13-01": None}]),
        (record({"enum": ["a", "b"]}) | {"required": ["a"]}, [{"a": None, "b": None}], [{}, {"a": None, "c": None}]),
        ({"properties": {"a": {"not": {}}}}, [{}], [{"a": 1}]),
        ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
        (text("^a", format="starts_with"), ["ab"], ["ba"]),
        (text(r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.org$", format="email"), ["a.b@c.org"], ["a..b@c.org", "a@c.com"]),
        (text(r"^(?!\.)(?!.*\.\.)[a.]+$"), ["a.a"], [".a", "a..a"]),
        (text(r"^(?=.{1,253}\.?$)a+$"), ["a" * 253], ["a" * 254]),
        (text(r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?)?)$"), ["P1YT2H"], ["P", "P1YT"]),
        ({"anyOf": [{"type": "number"}, text(r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$")]}, [1.5], ["."]),
        (INT64, [2**63 - 1, 1024 - 2**63, 0], [2**63, -1 - 2**63, 0.5]),
    ],
    ids=lambda value: str(value)[:50] if isinstance(value, dict) else "",
)
def test_what_is_allowed(walker, schema, good, bad):
    assert [allows(walker, schema, value) for value in good + bad] == [True] * len(good) + [False] * len(bad)


@settings(max_examples=20)
@given(bound=st.integers(2**53, 2**62), exclusive=st.booleans(), sign=st.sampled_from([1, -1]))
def test_a_large_bound_is_never_passed(walker, bound, exclusive, sign):
    for side, outwards in (("max", 1), ("min", -1)):
        name = f"exclusive{side.title()}imum" if exclusive else f"{side}imum"
        schema, first_outside = {"type": "integer", name: sign * bound}, sign * bound + outwards * (not exclusive)
        assert not allows(walker, schema, first_outside)
        assert allows(walker, schema, first_outside - outwards * 1025)


@pytest.mark.parametrize("tags", [[{"const": 1}, {"enum": [1, 2]}], [{"const": 1}, {"type": "integer"}]])
def test_a_union_whose_tags_overlap_is_refused(walker, tags):
    branches = [{"type": "object", "properties": {"tag": tag}, "required": ["tag"]} for tag in tags]
    with pytest.raises(InvalidRequestError, match="oneOf needs branches"):
        walker.start({"json_schema": {"oneOf": branches, "discriminator": {"propertyName": "tag"}}}, {})
