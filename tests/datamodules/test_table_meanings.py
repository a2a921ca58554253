"""A cell means what its writer meant, in the training file and in later ones, or the run stops."""

import warnings

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

from gapa_lightning import GAPAError
from gapa_lightning.datamodules import TableDataModule
from gapa_lightning.storage.schemas import SCHEMAS
from tests.tables import all_rows, houses, read, saved, written

TABLE = houses()
PRICE, ROOMS = TABLE["price"], TABLE["rooms"]
TEXT = TABLE.to_csv(index=False, lineterminator="\n")


def learnt(cells, price=PRICE, **options):
    return TableDataModule(
        pd.DataFrame({"a": cells, "price": price}), target="price", split="order", **options
    )


def later(data, cells):
    """The inputs and the flags of new cells."""
    data.paths["predict"] = saved(pd.DataFrame({"a": cells}), "new.csv")
    with warnings.catch_warnings(action="ignore"):
        ((x, own),) = data.predict_dataloader()
    return x, own.flags.to_pylist()


def years(first, last):
    days = np.random.default_rng(0).integers(0, 365 * (last - first), 100)
    return pd.Series(np.datetime64(f"{first}-01-01") + days)


@pytest.mark.parametrize("span", [(1940, 2000), (1925, 1965), (1990, 2060), (2021, 2023)])
@pytest.mark.parametrize("form", ["%m/%d/%y", "%d-%b-%y"])
def test_a_two_digit_year_takes_its_century_from_the_column(span, form):
    dates = years(*span)
    x = all_rows(data := learnt(dates))[0]
    assert torch.equal(later(data, dates.dt.strftime(form))[0], x)
    assert torch.equal(all_rows(learnt(dates.dt.strftime(form)))[0], x)


def test_years_that_span_a_century_ask_for_four_digits():
    dates = years(1910, 2020)
    for attempt in (lambda short: later(learnt(dates), short), lambda short: learnt(short).setup()):
        with pytest.raises(GAPAError, match=r"do not tell its century.*four digits"):
            attempt(dates.dt.strftime("%m/%d/%y"))


@pytest.mark.parametrize(("span", "year"), [((1940, 2000), 1955), ((1970, 2060), 2055)])
def test_an_encoding_of_version_2_changes_its_century_only_where_training_went_further_back(span, year):
    data = learnt(years(*span))
    data.setup()
    state = data.state_dict()
    for key in SCHEMAS["column"].added:
        del state["encoding"]["inputs"][0][key]
    data.load_state_dict(state)
    x, _ = later(data, ["11/28/55", f"{year}-11-28"])
    assert torch.equal(x[0], x[1])


INSTANTS = pd.Series(pd.Timestamp("2023-01-01", tz="UTC") + pd.to_timedelta(TABLE["id"] * 61, "h"))


@pytest.mark.parametrize("zone", ["UTC", "+05:30", "America/Los_Angeles"])
@pytest.mark.parametrize("spell", [lambda stamp: stamp, pd.Timestamp.isoformat], ids=["typed", "text"])
def test_one_instant_gives_one_input_in_whatever_zone_it_is_written(zone, spell):
    x = all_rows(data := learnt(INSTANTS.dt.tz_convert(zone).map(spell)))[0]
    np.testing.assert_allclose(x[:25, 0].diff(), 61 / 24, atol=1e-4)
    for cells in (INSTANTS.dt.strftime("%Y-%m-%dT%H:%MZ"), INSTANTS.dt.tz_convert("-08:00")):
        assert torch.equal(later(data, cells)[0], x)


def test_the_hours_between_two_zones_are_the_true_ones():
    landed = (INSTANTS + pd.to_timedelta(ROOMS, "h")).dt.tz_convert("Asia/Tokyo")
    x, _ = read(saved(pd.DataFrame({"left": INSTANTS, "landed": landed, "price": PRICE})))
    np.testing.assert_allclose(x[:, -1], ROOMS, rtol=1e-5)


def test_a_zone_is_refused_where_the_training_times_named_none():
    with pytest.raises(GAPAError, match=r"row 2 of the column 'a'.* names a time zone"):
        later(learnt(INSTANTS.dt.tz_localize(None)), INSTANTS)


def test_large_numbers_keep_their_last_digits():
    seconds = 1_700_000_000 + ROOMS * 1000 + TABLE["id"] % 7
    x = all_rows(data := learnt(seconds))[0]
    assert (x[:, 0] - x[0, 0]).tolist() == (seconds - seconds[0]).tolist()
    assert torch.equal(later(data, seconds)[0], x)
    with pytest.raises(GAPAError, match="Subtract a constant"):
        learnt(ROOMS, price=seconds).setup()


def labelled(labels):
    return pd.Series(labels * 50)[:100]


@pytest.mark.parametrize("labels", [["AA", "Aa", "aa"], ["mW", "MW"], ["AaBb", "Aabb", "aabb"]])
def test_codes_that_differ_in_case_stay_apart_as_inputs_and_as_classes(labels):
    data = learnt(labelled(labels))
    assert data.feature_names == [f"a={label}" for label in labels]
    assert torch.equal(later(data, labels)[0], torch.eye(len(labels)))
    assert learnt(TABLE["area"], price=labelled(labels)).classes == sorted(labels)


@pytest.mark.parametrize("labels", [["Sox2", "SOX2"], ["007", "7"], ["null", None], ["Inc", "Inc."]])
def test_other_spellings_are_merged_unless_the_target_tells_them_apart(labels):
    cells = labelled([*labels, "other"])
    assert len(learnt(cells).feature_names) == 2
    assert len(learnt(cells, price=PRICE + 20_000 * (cells == labels[0])).feature_names) == 3


@pytest.mark.parametrize("labels", [["EU", "NA", "AS"], ["+", "-"]])
def test_a_label_that_is_spelt_like_a_missing_value_is_kept_or_asked_about(labels):
    assert learnt(labelled(labels)).feature_names == [f"a={label}" for label in labels]
    with pytest.raises(GAPAError, match="may be a class") as caught:
        learnt(TABLE["area"], price=labelled(labels)).setup()
    data = learnt(TABLE["area"], price=labelled(labels), **caught.value.settings)
    assert data.classes == sorted(labels)
    again = learnt(TABLE["area"], price=labelled(labels))
    again.load_state_dict(data.state_dict())
    assert len(all_rows(again)[1]) == 100


@pytest.mark.parametrize(
    ("unit", "same", "other"), [("MW", "Mw", "mW"), ("kB", "KB", "kb"), ("mL", "ml", "ML")]
)
def test_a_unit_keeps_the_case_that_gives_its_size(unit, same, other):
    data = learnt([f"{area} {unit}" for area in TABLE["area"]])
    assert later(data, [f"50 {same}"])[0].item() == 50
    with pytest.raises(GAPAError, match=f"holds '50 {other}', but the column's unit is '{unit}'"):
        later(data, [f"50 {other}"])
    with pytest.raises(GAPAError, match="case changes its size"):
        learnt([f"{area} {(unit, other)[row % 2]}" for row, area in enumerate(TABLE["area"])]).setup()


def test_a_saved_index_is_no_input():
    table = houses(400).sort_values("price", ignore_index=True).sample(100, random_state=0)
    table.to_parquet("a.parquet")
    table.to_csv("a.csv")
    for source in ("a.parquet", "a.csv", pd.read_csv("a.csv"), table):
        torch.testing.assert_close(read(source), read(saved(table)), rtol=0, atol=0)


@pytest.mark.parametrize("start", ["", "\ufeff", "Sales report\n"])
def test_exports_that_were_joined_give_the_clean_result(start):
    header, *lines = TEXT.splitlines(keepends=True)
    path = written("".join([start, header, *lines[:30], start, header, *lines[30:]]))
    torch.testing.assert_close(read(path), read(saved(TABLE)), rtol=0, atol=0)


def test_a_repeated_header_is_told_from_one_in_another_order_and_from_categories():
    joined = pd.read_csv(written(TEXT + TEXT.partition("\n")[0]))
    for source in (joined, saved(joined, "a.xlsx")):
        torch.testing.assert_close(read(source), read(saved(TABLE)), rtol=0, atol=0)
    with pytest.raises(GAPAError, match="row 102 repeats the header with the columns in another order"):
        read(written(TEXT + TABLE.iloc[:, ::-1].to_csv(index=False)))
    games = pd.DataFrame({"home": labelled(["home", "away", "home"]), "away": labelled(["away", "home"])})
    assert len(read(saved(games), target="away")[1]) == 100


def test_a_partitioned_parquet_folder_is_one_table():
    TABLE.to_parquet("parts", partition_cols=["town"], index=False)
    expected = read(saved(TABLE.sort_values("town", kind="stable")), ignore="id")
    torch.testing.assert_close(read("parts", ignore="id"), expected, rtol=0, atol=0)
    with pytest.raises(GAPAError, match="is a folder"):
        read(".")


@pytest.mark.parametrize("row", [3, 290])
def test_a_very_long_cell_is_named_as_the_cause(row):
    table = houses(300)
    table.loc[row, "town"] = "x" * 140_000
    with pytest.raises(GAPAError, match="a cell of over 131,072 characters"):
        read(saved(table))


def test_a_formula_that_was_never_computed_is_no_empty_cell():
    book = openpyxl.load_workbook(saved(TABLE, "a.xlsx"))
    book.active["D5"] = "=E5*30"
    book.save("a.xlsx")
    with pytest.raises(GAPAError, match="D5 holds a formula that was never computed"):
        read("a.xlsx")
    assert len(read("a.xlsx", ignore="area")[1]) == 100


def test_a_dataframe_is_read_as_its_file_is_whatever_its_types():
    frame = TABLE.astype({"town": "category", "rooms": "Int64", "area": object}).set_index("sold")
    frame.iloc[3, 2] = str(frame.iloc[3, 2])
    torch.testing.assert_close(read(frame), read(saved(TABLE)), rtol=0, atol=0)
    months = TABLE["sold"].dt.to_period("M")
    assert torch.equal(all_rows(learnt(months))[0], all_rows(learnt(months.dt.to_timestamp()))[0])
    frame.iloc[7, 2] = "ask"
    with pytest.raises(GAPAError, match="In the DataFrame, row 7 of the column 'area' holds 'ask'"):
        read(frame)
    with pytest.raises(GAPAError, match="row 99 of the column 'a' holds '3'"):
        learnt([*TABLE["sold"][1:], 3]).setup()
    with pytest.raises(GAPAError, match="The table is a ndarray"):
        read(TABLE.to_numpy())


def test_an_input_clearly_beyond_its_training_range_is_flagged_by_column():
    data = learnt(np.arange(600) % 21 + 0.5, price=houses(600)["price"])
    flags = later(data, [0.5, 21.4, 21.6, -0.6, 1e4])[1]
    assert flags == ["", "", "a above training range", "a below training range", "extreme a"]
    with pytest.warns(UserWarning, match="3 of the 5 rows of new.csv are flagged"):
        list(data.predict_dataloader())
    assert later(learnt(TABLE["sold"]), ["2022-01-01", "2024-09-01"])[1] == ["", "a above training range"]


def test_few_ordinary_rows_in_a_thin_tail_are_flagged():
    values = np.random.default_rng(0).normal(size=2600)
    flags = later(learnt(values[:600], price=houses(600)["price"]), [6, *values[600:]])[1]
    assert flags[0] == "a above training range" and sum(map(bool, flags[1:])) <= 1


def test_a_date_that_only_the_training_files_habit_settles_is_flagged():
    cells = TABLE["sold"].dt.strftime("%d/%m/%Y")
    assert later(learnt(cells), ["03/04/2022", "04/04/2022"])[1] == ["ambiguous date in a", ""]
    assert later(learnt(cells, day_first=True), ["03/04/2022"])[1] == [""]


@pytest.mark.parametrize("rows", [1000, 12_000])
def test_a_test_file_with_some_training_rows_is_refused(rows, monkeypatch):
    monkeypatch.setattr("gapa_lightning.datamodules.tables.split.WITNESSES", 1000)
    table = houses(rows)
    mixed = pd.concat([table[:200], houses(200, seed=1)])
    with pytest.raises(GAPAError, match=r"trained on: about [456]\d% of its rows"):
        TableDataModule(table, target="price", split="order", test_path=mixed).test_dataloader()


def test_new_rows_that_repeat_old_ones_by_chance_are_scored():
    def discrete(seed):
        return pd.DataFrame(np.random.default_rng(seed).integers(0, 8, (500, 3)), columns=["a", "b", "price"])

    data = TableDataModule(discrete(0), target="price", task="regression", test_path=discrete(1))
    assert len(data.test_dataloader().dataset) == 500


@pytest.mark.parametrize("marker", [-999, -9999.0, 99999, 1e30])
@pytest.mark.parametrize(("column", "every"), [("price", 33), ("price", 8), ("area", 8)])
def test_a_conventional_marker_far_from_the_others_is_an_empty_cell(marker, column, every, printed):
    marked, empty = (
        TABLE.assign(**{column: TABLE[column].mask(TABLE["id"] % every == 0, v)}) for v in (marker, None)
    )
    torch.testing.assert_close(read(marked), read(empty), rtol=0, atol=0)
    assert "the target is missing. If" in printed() or "is taken for no value" in printed()
    assert (
        max(part.abs().max() for part in read(marked, missing=[], keep_extremes=True)) >= abs(marker) * 0.99
    )


def test_another_far_target_that_repeats_is_asked_about():
    table = TABLE.assign(price=PRICE.mask(TABLE["id"] % 10 == 0, 77777))
    with pytest.raises(GAPAError, match=r"is 77777 in rows 9, 19.*missing=\[77777\].*missing=\[\]"):
        read(table)
    assert [len(read(table, missing=given)[1]) for given in ([77777], [])] == [90, 100]


def test_a_later_file_may_have_markers_that_training_lacked():
    new = houses(4, seed=1).assign(price=[-999, 5000, -999, 6000])
    assert TableDataModule(TABLE, target="price", test_path=new).test_dataloader().dataset.y.tolist() == [
        [5000],
        [6000],
    ]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_an_infinite_target_is_an_error(name):
    with pytest.raises(GAPAError, match="of the column 'price' holds '-inf'"):
        read(saved(TABLE.assign(price=PRICE.mask(TABLE["id"] == 9, -np.inf)), name))


@pytest.mark.parametrize("cell", ["(15.3)", "1,500.5-"])
def test_an_accountants_negative_number_is_not_offered_as_a_missing_value(cell):
    with pytest.raises(GAPAError, match="may be negative") as caught:
        learnt([cell, *TABLE["area"][1:]]).setup()
    assert caught.value.settings == {}
