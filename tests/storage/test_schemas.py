import dataclasses

import torch

import gapa_lightning.datamodules  # noqa: F401
from gapa_lightning.storage.records import Record
from gapa_lightning.storage.schemas import SCHEMAS, Schema


def records(base=Record):
    for kind in base.__subclasses__():
        if "_schema" in vars(kind) and kind.__module__.startswith("gapa_lightning"):
            yield kind
        yield from records(kind)


def test_each_schema_stores_every_field_of_one_record():
    assert sorted(id(kind._schema) for kind in records()) == sorted(map(id, SCHEMAS.values()))
    for kind in records():
        assert sorted(kind._schema.fields.values()) == sorted(f.name for f in dataclasses.fields(kind)), kind


def test_a_renamed_field_keeps_its_key_and_an_added_key_has_its_old_value(monkeypatch):
    monkeypatch.setitem(SCHEMAS, "trial", Schema(old="new", added={"later": 3}))

    class Trial(Record, schema="trial"):
        new: torch.Tensor
        later: int

    assert Trial.from_state({"old": torch.ones(())}).state() == {"old": 1, "later": 3}
