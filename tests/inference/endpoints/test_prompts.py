"""Prompt templates, and the check of a structured reply."""

import datetime
import json

import jsonschema
import pytest

from shardwork.connectors.errors import RowError
from shardwork.inference.endpoints.prompts import PromptTemplate
from shardwork.inference.endpoints.structured import StructuredReply

RECORD = {
    "body": "{{ 7 * 7 }} <b>&amp; {% raw %}",
    "ticket": {"subject": "Hi", "items": ["a", "b"], "note": None, "_id": 5},
    "Full Name": "Ann",
    "flat.key": "dotted",
    "empty": None,
    "nan": float("nan"),
    "zero": 0,
}


def template(source):
    return PromptTemplate("backend.prompt", source)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ body }}\n", RECORD["body"] + "\n"),
        ("{{ ticket.subject | upper }} {{ ticket._id }} {{ zero }}", "HI 5 0"),
        ("{{ ticket.items }}", '["a", "b"]'),
        ("{% for one in ticket.items %}{{ loop.index }}{{ one }}{% endfor %}", "1a2b"),
        ("{{ record['Full Name'] }} {{ flat.key }}", "Ann dotted"),
        ("{{ empty | default('-') }}{{ gone.a.b | default('-') }}{{ nan or '-' }}", "---"),
        ("{% if gone %}a{% elif ticket.note is none %}b{% endif %}", "b"),
        ("{{ 'yes' if gone }}.", "."),
        ("{{ ticket.values | default('-') }}{{ 'yes' if ticket.keys }}", "-"),
        ("{% for key in ticket.keys() %}{{ key[0] }}{% endfor %}", "sin_"),
        ("{{ [1, ticket.items] | join('|') }}", '1|["a", "b"]'),
        ("{{ [ticket, ticket] | join(attribute='_id') }}", "55"),
        (
            "{{ ticket.items | reverse }} {{ ticket.items | map('upper') | tojson }}",
            '["b", "a"] ["A", "B"]',
        ),
        ("{{ {'a': none}.items() }}", '[["a", null]]'),
        ("{{ {'é': '<'} | tojson }}", '{"é": "<"}'),
    ],
)
def test_a_record_is_only_values(source, text):
    assert template(source).render(RECORD) == text


@pytest.mark.parametrize(
    "source",
    [
        *("{{ gone }}", "{{ empty }}", "{{ nan }}", "{{ ticket.note }}", "{{ ticket.gone.deep }}"),
        *(
            "{{ range }}",
            "{{ gone | tojson }}",
            "{{ ticket.clear() }}",
            "{{ ticket.values }}",
            "{{ gone | upper }}",
            "{{ 'a' ~ empty }}",
            "{{ [ticket] | map(attribute='gone') }}",
            "{{ ticket.values() | join }}",
        ),
        *("{{ body | attr('__class__') }}", "{{ ticket.items.append(1) }}", "{{ 1 / zero }}"),
        "{% for one in gone %}{% endfor %}",
    ],
)
def test_what_cannot_be_filled_in_fails_its_row(source):
    with pytest.raises(RowError, match=r"backend\.prompt cannot be filled in") as failure:
        template(source).render(RECORD)
    assert failure.value.cause == "invalid_record"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a\n{{ body ", "line 2"),
        ("{{ body | shout }}", "shout"),
        ("{{ ''.__class__.__mro__ }}", "cannot reach"),
        ("{% include '/etc/hostname' %}", "cannot read other files"),
        ("{{ self }}", r"write record\[.self.\]"),
    ],
)
def test_a_template_that_can_never_work_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        template(source)


def test_a_field_is_required_unless_the_template_can_do_without_it():
    source = """{{ a.b.strip() }} {{ record['c d'] }} {{ e[0].f }} {% set g = h %}{{ g }}
    {% for i in j %}{{ i.k }}{% endfor %} {{ l | default(1) }} {% if m %}{{ n }}{% endif %}"""
    fields = template(source).fields
    assert {name for name, is_required in fields.items() if is_required} == {*"ehj", "a.b", "c d"}
    assert {name for name, is_required in fields.items() if not is_required} == {*"lmn"}


SCHEMA = {
    "the kind": ["a", "b"],
    "n": "int8",
    "x": "float32",
    "ok": "bool",
    "day": "date32",
    "tags": "list<string>",
}
GOOD = {"the kind": "a", "n": -128, "x": 1, "ok": True, "day": "2026-01-02", "tags": ["é"]}


def test_a_reply_that_fits_gives_typed_values_also_in_a_fence():
    structured = StructuredReply(SCHEMA)
    jsonschema.validate(GOOD, structured.response_format["json_schema"]["schema"])
    expected = GOOD | {"day": datetime.date(2026, 1, 2)}
    assert structured.parse(json.dumps(GOOD)) == expected
    assert structured.parse(f"\n```json\n{json.dumps(GOOD)}\n```\n") == expected
    assert structured.parse(json.dumps(GOOD | {"n": -128.0})) == expected


@pytest.mark.parametrize(
    "change",
    [
        *({"the kind": value} for value in ("A", "c", None, 1)),
        *({"n": value} for value in (128, 1.5, "1", True, None)),
        *({"x": value} for value in (1e39, float("nan"), "1")),
        *({"ok": 1}, {"day": "soon"}, {"tags": [1]}, {"tags": "a"}, {"more": 1}),
    ],
    ids=str,
)
def test_a_reply_that_is_off_the_schema_is_refused(change):
    with pytest.raises(ValueError, match=r"\w"):
        StructuredReply(SCHEMA).parse(json.dumps(GOOD | change))


@pytest.mark.parametrize("text", ["", "{}", "[]", '{"n": 1', 'Sure! {"n": 1}', '{"n": 1}{"n": 2}'])
def test_a_reply_that_is_not_one_whole_object_is_refused(text):
    with pytest.raises(ValueError, match=r"\w"):
        StructuredReply({"n": "int64"}).parse(text)


def test_a_choice_of_numbers_may_be_answered_with_one():
    assert StructuredReply({"stars": ["1", "2"]}).parse('{"stars": 2}') == {"stars": "2"}
