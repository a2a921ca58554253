"""Rows that belong together stay on one side of the split."""

import numpy as np
import pandas as pd
import pytest

import gapa_lightning as gl
from gapa_lightning.datamodules import TableDataModule
from tests.tables import houses, saved


def parts(table, target="price", **options):
    """The table's training, validation and test rows, and the DataModule."""
    data = TableDataModule(saved(table), target=target, **options)
    return [table[mask] for mask in data._known().split.masks().values()], data


def shared(tables, columns):
    """How many values of these columns occur in more than one of the tables."""
    return int(pd.concat([table[columns].drop_duplicates() for table in tables]).duplicated().sum())


def visits(people, each, name="patient_id"):
    person = np.random.default_rng(0).permutation(np.repeat(1000 + 7 * np.arange(people), each))
    return houses(people * each).drop(columns="id").assign(**{name: person})


def test_independent_rows_have_the_split_of_earlier_releases():
    part = np.repeat([0, 1, 2], [60, 20, 20])
    np.random.RandomState(3).shuffle(part)
    tables, _ = parts(houses(), seed=3)
    assert [table.index.tolist() for table in tables] == [
        np.flatnonzero(part == i).tolist() for i in range(3)
    ]


@pytest.mark.parametrize("split", ["random", "order"])
def test_copies_stay_together_even_under_new_row_numbers(split):
    table = pd.concat([houses(50)] * 4, ignore_index=True).assign(id=np.arange(200))
    tables, _ = parts(table, split=split)
    assert shared(tables, ["area", "price"]) == 0
    assert list(map(len, tables)) == [120, 40, 40]
    assert shared(parts(table, split=split, group=False)[0], ["area", "price"]) > 20


def test_an_oversampled_class_stays_together():
    table = (
        houses(1000).drop(columns=["id", "price"]).assign(sick=lambda t: np.where(t.index < 40, "yes", "no"))
    )
    tables, _ = parts(pd.concat([table, *[table[:40]] * 20], ignore_index=True), "sick")
    assert shared(tables, ["sold", "area"]) == 0


@pytest.mark.parametrize("kind", ["noisy classes", "settled", "correlated"])
def test_discrete_rows_that_are_equal_by_chance_are_split_freely(kind):
    random = np.random.default_rng(0)
    x = random.integers(0, 4, (2000, 4))
    if kind == "correlated":
        x = random.integers(0, 50, (100, 6))[random.integers(0, 100, 2000)]
    y = x @ np.arange(x.shape[1]) + 0.5 if kind == "settled" else random.choice(["a", "b"], 2000)
    table = pd.DataFrame(x).add_prefix("x").assign(y=y)
    (train, _, test), _ = parts(table, "y")
    assert test.equals(parts(table, "y", group=False)[0][2])
    assert len(test.merge(train.drop_duplicates())) > 0.85 * len(test)


def test_an_identifier_whose_values_repeat_is_the_group(caplog):
    with caplog.at_level("INFO"):
        tables, data = parts(visits(60, 5))
    assert shared(tables, ["patient_id"]) == 0 and list(map(len, tables)) == [180, 60, 60]
    assert "The `group` is 'patient_id', with 60 entities" in caplog.text
    entities = data.val_dataloader().dataset.entities
    assert (entities == pd.factorize(tables[1]["patient_id"])[0]).all()
    assert shared(parts(visits(60, 5), group=False)[0], ["patient_id"]) > 30


def test_a_named_group_is_no_amount_and_is_stored_with_the_split():
    table = visits(60, 5, "Person")
    assert shared(parts(table)[0], ["Person"]) > 30
    tables, data = parts(table, group="person")
    assert shared(tables, ["Person"]) == 0 and "Person" not in data.feature_names
    later = TableDataModule(saved(table, "again.parquet"), target="price", group=False, seed=9)
    later.load_state_dict(data.state_dict())
    assert later.test_dataloader().dataset.y[:, 0] == pytest.approx(tables[2]["price"].to_numpy())


def test_a_group_that_is_an_input_is_tested_on_known_and_new_entities():
    (train, val, test), data = parts(visits(30, 20, "store_id"))
    assert (~test["store_id"].isin(train["store_id"])).sum() == 60 == len(test) / 2
    assert val["store_id"].isin(train["store_id"]).all()
    rows = data.test_dataloader().dataset
    names = [data.feature_names[place] for place in rows.entity_inputs]
    assert sorted(names) == [f"store_id={store}" for store in sorted(train["store_id"].unique())]


def test_a_date_that_sorts_the_file_is_the_time():
    def time(table, **options):
        return parts(table, **options)[1]._known().structure.time

    table = houses(200).assign(shop=np.arange(200) % 4)
    assert time(table) is None
    assert time(table.sort_values("sold")) == time(table.sort_values("sold", ascending=False)) == "sold"
    assert time(table.sort_values(["shop", "sold"])) == "sold"
    assert time(table.sort_values("sold"), time=False) is None
    assert "id" in parts(table, time="id")[1].feature_names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "towns"}, "no column named 'towns'.*Correct `group`"),
        ({"time": "when"}, "no column named 'when'.*Correct `time`"),
        ({"group": "town"}, "has 3 different values"),
        ({"time": "floor"}, "has 2 different values"),
        ({"group": "price"}, "other than the target"),
        ({"time": True}, "Name a column"),
    ],
)
def test_a_group_or_time_that_cannot_serve_is_refused(options, message):
    with pytest.raises(gl.GAPAError, match=message):
        parts(houses().assign(floor=np.arange(100) % 2), **options)
