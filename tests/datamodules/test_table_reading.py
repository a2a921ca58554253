"""From a file's cells to tensors."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from gapa_lightning import GAPAError
from gapa_lightning.datamodules import TableDataModule
from gapa_lightning.datamodules.tables import files
from tests.tables import all_rows, changed, houses, read, saved, tensors, written

TABLE = houses()
TEXT = TABLE.to_csv(index=False, lineterminator="\n")


def dated(form, table=TABLE):
    return table.assign(sold=table["sold"].dt.strftime(form))


def assert_clean(path, **options):
    torch.testing.assert_close(read(path, **options), read(saved(TABLE)), rtol=0, atol=0)


def test_inputs_are_the_numbers_the_dates_cycles_and_one_input_for_each_category():
    x, y = read(saved(TABLE))
    days = (TABLE["sold"] - pd.Timestamp(0)).dt.days
    waves = [wave(2 * np.pi * days / period) for period in (365.2425, 7) for wave in (np.sin, np.cos)]
    towns = [TABLE["town"] == town for town in TABLE["town"][:60].value_counts().index]
    expected = np.stack([TABLE["area"], TABLE["rooms"], days - days[:60].median(), *waves, *towns], 1)
    np.testing.assert_allclose(x, expected.astype(float), atol=1e-5)
    np.testing.assert_allclose(y[:, 0], TABLE["price"], rtol=1e-6)


def with_price(form):
    return TABLE.assign(price=TABLE["price"].map(form))


FORMS = {
    "parquet": lambda: saved(TABLE, "a.parquet"),
    "zoned parquet": lambda: saved(
        TABLE.assign(sold=TABLE["sold"].dt.tz_localize("Asia/Tokyo")), "a.parquet"
    ),
    "xlsx below a title": lambda: saved(TABLE, "a.xlsx", startrow=2, startcol=1),
    "tabs": lambda: saved(TABLE, "a.tsv", sep="\t"),
    "gzip": lambda: Path("a.csv.gz").write_bytes(gzip.compress(TEXT.encode())) and "a.csv.gz",
    "semicolons and decimal commas": lambda: saved(TABLE, "a.csv", sep=";", decimal=","),
    "thousands points": lambda: saved(
        with_price(lambda p: f"{p:_.2f}".replace(".", ",").replace("_", ".")), "a.csv", sep=";", decimal=","
    ),
    "dollars": lambda: saved(with_price("${:,.2f}".format), "a.csv"),
    "byte-order mark and Windows line ends": lambda: written(
        TEXT.replace("\n", "\r\n"), encoding="utf-8-sig"
    ),
    "empty rows": lambda: written(TEXT.replace("\n", "\n\n,,,,,\n", 3)),
    "title": lambda: written("Price\nExported,2024-01-01\n\n" + TEXT),
    "totals": lambda: written(TEXT + f"Total,,,,,{TABLE['price'].sum()}\n"),
    "trailing separator": lambda: written(TEXT.replace("\n", ",\n")),
    "names": lambda: saved(TABLE.rename(columns=lambda name: f" {name.upper()} "), "a.csv"),
    "column order": lambda: saved(TABLE.iloc[:, ::-1], "a.csv"),
    "a data frame's index": lambda: written(TABLE.to_csv()),
    "spellings": lambda: written(TEXT.replace("Oslo", " OSLO", 4).replace("ü", "u\u0308", 4)),
    "day first": lambda: saved(dated("%d.%m.%Y"), "a.csv"),
    "month first": lambda: saved(dated("%m/%d/%y 12:00 AM"), "a.csv"),
    "month names": lambda: saved(dated("%b %d, %Y"), "a.csv"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_saved_another_way_gives_the_clean_files_tensors(form):
    assert_clean(FORMS[form]())


def test_an_unknown_encoding_asks_for_the_option():
    with pytest.raises(GAPAError, match=r"not UTF-8.*`encoding`"):
        read(written(TEXT, encoding="cp1252"))
    assert_clean("other.csv", encoding="cp1252")


def test_dates_that_allow_both_orders_ask_for_the_option():
    early = TABLE.assign(sold=TABLE["sold"].map(lambda day: day.replace(day=day.day % 12 + 1)))
    with pytest.raises(GAPAError, match=r"column 'sold'.*Set `day_first`"):
        read(saved(dated("%d/%m/%Y", early), "a.csv"))
    torch.testing.assert_close(read("a.csv", day_first=True), read(saved(early)))


@pytest.mark.parametrize(("decimal", "first"), [(",", 1.1), (".", 1100)])
def test_numbers_that_allow_both_marks_ask_for_the_option(decimal, first):
    saved(pd.DataFrame({"rooms": TABLE["rooms"], "price": [f"1,{100 + n}" for n in range(100)]}), sep=";")
    with pytest.raises(GAPAError, match=r"row 2 of the column 'price' holds '1,100'.*Set `decimal`"):
        read("houses.csv")
    assert read("houses.csv", decimal=decimal)[1][0].item() == pytest.approx(first)


def test_one_mistyped_comma_does_not_multiply_a_column_by_a_thousand():
    table = pd.DataFrame({"rooms": TABLE["rooms"], "price": [f"1.{100 + n}" for n in range(100)]})
    assert read(saved(table))[1][0].item() == pytest.approx(1.1)
    with pytest.raises(GAPAError, match="Set `decimal`"):
        read(saved(changed("price", 9, "2,5", table)))


def test_a_workbooks_true_numbers_do_not_decide_how_a_typed_cell_is_read():
    saved(changed("area", 3, 1.234, changed("area", 2, "1,250")), "a.xlsx")
    with pytest.raises(GAPAError, match="Set `decimal`"):
        read("a.xlsx")
    assert read("a.xlsx", decimal=",")[0][:3, 0].tolist() == pytest.approx([1.25, 1.234, TABLE["area"][2]])


def test_a_workbook_with_two_likely_sheets_asks_which():
    with pd.ExcelWriter("a.xlsx") as book:
        for name, table in {"notes": TABLE[["town"]], "old": houses(seed=1), "new": TABLE}.items():
            table.to_excel(book, sheet_name=name, index=False)
    with pytest.raises(GAPAError, match=r"'old', 'new' all have the columns. Set `sheet`"):
        read("a.xlsx")
    assert_clean("a.xlsx", sheet="new")


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize(("column", "cell"), [("area", "ask"), ("rooms", "inf"), ("sold", "today")])
def test_a_stray_word_is_reported_with_its_row(name, column, cell):
    with pytest.raises(GAPAError, match=f"row 42 of the column '{column}' holds '{cell}', which is not a"):
        read(saved(changed(column, 42, cell), name))


def test_a_missing_number_is_the_training_median_and_is_marked(printed):
    x, _ = read(saved(changed("area", 4, "ask")), missing=["ask"])
    assert x[2, 0].item() == pytest.approx(TABLE["area"][:60].drop(2).median())
    assert x[:, 1].nonzero().tolist() == [[2]]
    assert "1 missing, filled with" in printed()


def test_rows_without_a_target_are_dropped_before_the_split(printed):
    assert_clean(saved(pd.concat([TABLE, houses(30, seed=1).assign(price=None)]), "a.csv"))
    assert "Dropped rows 102, 103, 104, 105, 106 and 25 more: the target is missing" in printed()


def test_identifiers_free_text_and_constants_are_no_inputs(printed):
    numbers = np.random.default_rng(0).permutation(100)
    extra = {
        "n": numbers,
        "userid": numbers**3,
        "note": [f"see {n}" for n in numbers],
        "one": 1,
        "none": None,
    }
    assert_clean(saved(TABLE.assign(**extra, skip=numbers % 7), "a.csv"), ignore="Skip")
    for line in ("n left out: a row number", "userid left out: an identifier", "none left out: empty"):
        assert line in printed()
    assert read("a.csv", ignore=["skip"], numeric=["n"])[0][:, 1].tolist() == numbers.tolist()


def test_a_column_of_codes_is_a_category_and_an_amount_paid_is_not():
    table = pd.DataFrame({"StoreID": TABLE["rooms"] * 11, "paid": TABLE["rooms"], "price": TABLE["price"]})
    x, _ = read(saved(table))
    assert x[:, 0].tolist() == TABLE["rooms"].tolist()
    assert x.shape == (100, 6) and x[:, 1:].sum(1).eq(1).all()


def test_two_dates_also_give_the_hours_between_them():
    table = TABLE.assign(until=TABLE["sold"] + pd.to_timedelta(TABLE["rooms"] * 90, "min"))
    x, _ = read(saved(table[["sold", "until", "price"]]))
    np.testing.assert_allclose(x[:, -1], TABLE["rooms"] * 1.5, rtol=1e-6)


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_a_duration_is_in_seconds_whatever_the_file_counts_in(unit):
    table = TABLE[["price"]].assign(wait=pd.to_timedelta(TABLE["rooms"], "min").dt.as_unit(unit))
    assert read(saved(table, "a.parquet"))[0][:, 0].tolist() == (60 * TABLE["rooms"]).tolist()


def test_labels_and_zeros_and_ones_are_classes_and_other_whole_numbers_ask():
    data = TableDataModule(saved(TABLE.assign(big=(TABLE["area"] > 99) * 1)), target="Town", split="order")
    assert data.classes == ["New York", "Oslo", "Zürich"]
    assert [data.classes[code] for code in all_rows(data)[1][:, 0]] == TABLE["town"].tolist()
    assert TableDataModule("houses.csv", target="big").classes == ["0", "1"]
    with pytest.raises(GAPAError, match="Set `task`"):
        read("houses.csv", target="rooms")
    assert read("houses.csv", target="rooms", task="regression")[1][:, 0].tolist() == TABLE["rooms"].tolist()
    assert read("houses.csv", target="rooms", task="classification")[1].dtype == torch.int64


def test_several_targets_come_in_the_order_asked_for():
    _, y = read(saved(TABLE), target=["price", "area"])
    np.testing.assert_allclose(y, TABLE[["price", "area"]], rtol=1e-6)


def test_a_random_split_follows_its_seed_and_uses_each_row_once():
    first, again, other = (read(saved(TABLE), split="random", seed=seed)[1][:, 0] for seed in (1, 1, 2))
    assert torch.equal(first, again) and set(first[:60].tolist()) != set(other[:60].tolist())
    np.testing.assert_allclose(first.sort().values, TABLE["price"].sort_values(), rtol=1e-6)


def test_separate_files_are_encoded_like_the_training_file():
    files = {
        "val_path": saved(TABLE[60:80].iloc[:, ::-1], "b.xlsx"),
        "test_path": saved(TABLE[80:], "c.parquet"),
    }
    assert_clean(saved(TABLE[:60], "a.csv"), **files)


def test_extreme_rows_are_named_and_only_a_strange_input_is_still_tested():
    table = changed("area", 99, 46826, changed("area", 70, 9999, changed("price", 7, 429491)))
    data = TableDataModule(saved(table), target="price", split="order")
    with pytest.warns(UserWarning) as caught:
        x, y = all_rows(data)
    assert "'price' is extreme in row 7 (429,491)" in str(caught[0].message)
    assert "'area' is extreme in row 99 (46,826), row 70 (9,999)" in str(caught[1].message)
    np.testing.assert_allclose(y[:, 0], TABLE["price"].drop([5, 68]), rtol=1e-6)
    assert x[:, 0].max() == 46826
    assert len(read("houses.csv", keep_extremes=True)[1]) == 100


def test_a_long_tail_among_many_zeros_is_not_extreme():
    random = np.random.default_rng(0)
    claims = random.lognormal(6, 1, 3000).round(2) * (random.random(3000) < 0.012)
    assert len(read(saved(houses(3000).assign(price=claims)))[1]) == 3000


FAULTS = {
    "no column named 'prize'. The nearest names are 'price'": lambda: read(saved(TABLE), target="prize"),
    "no column named 'twon'.*'town'.*`ignore`": lambda: read(saved(TABLE), ignore=["twon"]),
    "no file at": lambda: read("absent.csv"),
    "is empty": lambda: read(written("")),
    "no rows of data": lambda: read(saved(TABLE[:0], "a.parquet")),
    "too few rows: 1": lambda: read(saved(TABLE[:1])),
    "too few rows: 6 of its 30": lambda: read(saved(TABLE[:30])),
    "row 102 .* has 7 cells": lambda: read(written(TEXT + "1,2021-01-01,Oslo,50,5,2,100\n")),
    "row 103 .* has 7 cells": lambda: read(written(TEXT + "\n1,2021-01-01,Oslo,50,5,2,\n")),
    "row 102 .* has 3 cells": lambda: read(written(TEXT + "1,2021-01-01,Os")),
    "row 102 cannot be split": lambda: read(written(TEXT + '1,"2021\n' + TEXT)),
    "'area' and 'Area'": lambda: read(saved(TABLE.assign(Area=1))),
    "not a whole xlsx": lambda: read(written(TEXT, "a.xlsx")),
    "a.parquet cannot be read": lambda: read(written(TEXT, "a.parquet")),
    "no column to predict from": lambda: read(saved(TABLE[["id", "price"]])),
    "holds dates": lambda: read(saved(TABLE), target="sold"),
    "several targets must all be numbers": lambda: read(saved(TABLE), target=["price", "town"]),
    "same in every training row": lambda: read(saved(TABLE.assign(price=2.5))),
    "holds the rows that the network was trained on": lambda: read(
        saved(TABLE), test_path=saved(pd.concat([houses(seed=1), TABLE]), "grown.csv")
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_one_paragraph(message):
    with pytest.raises(GAPAError, match=message) as caught:
        FAULTS[message]()
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_an_oversized_file_is_refused_before_its_rows_are_read(name, monkeypatch):
    monkeypatch.setattr(files, "MAX_CELLS", 3000)
    monkeypatch.setattr(files, "Chunk", lambda *_: pytest.fail("Rows were read."))
    with pytest.raises(GAPAError, match="limit for fitting and testing is 3,000 cells"):
        read(saved(houses(3000), name))


def test_the_taxi_sample_is_read_with_its_absurd_fare_named_and_set_aside(data_dir):
    data = TableDataModule(data_dir / "taxi/yellow_tripdata_2018-2020_sample.parquet", target="total_amount")
    with pytest.warns(UserWarning, match=r"'total_amount' is extreme in row 71106 \(429,491\)"):
        data.setup()
    assert 10 < data.train_dataloader().dataset.y.std() < 20
    assert tensors(data.val_dataloader())[1].max() < 1000
