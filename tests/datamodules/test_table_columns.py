"""Columns as people keep them, and one message for all that is wrong with a file."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from gapa_lightning import GAPAError
from gapa_lightning.datamodules import TableDataModule
from gapa_lightning.datamodules.tables import files
from tests.tables import all_rows, changed, houses, read, saved, written

TABLE = houses()
ROOMS = TABLE["rooms"]


def beside_price(cells, name="houses.csv", **options):
    return saved(TABLE[["price"]].assign(other=cells), name, **options)


@pytest.mark.parametrize(
    "labels",
    [
        ["1 stop", "1 stop", "1 stop", "non-stop", "2 stops"],
        ["1", "2", "3", "4", "5 or more"],
        ["1 year", "2 years", "3 years", "10+ years", "< 1 year"],
    ],
)
def test_labels_with_digits_among_other_labels_are_categories(labels):
    cells = ROOMS.map(dict(enumerate(labels, 1)))
    expected = pd.get_dummies(cells)[cells[:60].value_counts().index]
    assert read(beside_price(cells))[0].tolist() == expected.astype(float).to_numpy().tolist()


@pytest.mark.parametrize(
    "spell",
    [
        lambda h, m: f"{h}h {m}m" if m else f"{h}h",
        lambda h, m: f"{h} Hours and {m} mins",
        lambda h, m: f"{60 * h + m} min" if m else f"{h} hr",
        lambda h, m: str(pd.Timedelta(hours=h, minutes=m)),
    ],
)
def test_a_written_duration_is_its_seconds(spell):
    minutes = TABLE["id"] % 6 * 10
    x, _ = read(beside_price(list(map(spell, ROOMS, minutes))))
    assert x.tolist() == (3600 * ROOMS + 60 * minutes).to_frame().to_numpy().tolist()


def test_durations_beside_other_words_stay_text_unless_they_must_be_numbers(printed):
    path = saved(
        changed("wait", 9, "soon", TABLE.assign(wait=[f"{n // 60}h {n % 60}m" for n in TABLE["id"]]))
    )
    read(path)
    assert "'wait' is not read as durations, because row 9 holds 'soon'" in printed()
    with pytest.raises(GAPAError, match="row 9 of the column 'wait' holds 'soon'"):
        read(path, numeric="wait")
    assert read(path, missing="soon", numeric="wait")[0][:3, 7].tolist() == [60, 120, 180]


def test_a_target_of_a_few_durations_is_classes_unless_the_task_says_otherwise():
    path = saved(TABLE.assign(term=np.where(ROOMS > 2, "1 week", "2 days")))
    assert TableDataModule(path, target="term").classes == ["1 week", "2 days"]
    assert read(path, target="term", task="regression")[1].unique().tolist() == [2 * 86400, 7 * 86400]


def test_each_input_has_a_name():
    table = changed("town", 3, None, changed("town", 4, None, changed("area", 2, None)))
    path = saved(table.assign(paid=TABLE["sold"] + pd.to_timedelta(2 * ROOMS, "D")))
    data = TableDataModule(path, target="price", split="order")
    x = pd.DataFrame(all_rows(data)[0].numpy(), columns=data.feature_names)
    expected = {
        "rooms": ROOMS,
        "area missing": table["area"].isna(),
        "sold (cos of week)": np.cos(2 * np.pi * (TABLE["sold"] - pd.Timestamp(0)).dt.days / 7),
        "hours from sold to paid": 48 * ROOMS,
        "town=Oslo": table["town"] == "Oslo",
        "town missing": table["town"].isna(),
    }
    np.testing.assert_allclose(x[list(expected)], pd.DataFrame(expected).astype(float), atol=1e-5)


def test_one_unit_that_could_be_a_time_keeps_its_numbers():
    assert read(beside_price(ROOMS.map("{} m".format)))[0][:, 0].tolist() == ROOMS.tolist()


def test_two_units_are_named_with_their_counts(printed):
    def mixed(other):
        return [f"{area} {'km/kg' if row < other else 'kmpl'}" for row, area in enumerate(TABLE["area"])]

    with pytest.raises(GAPAError, match=r"row 2 of the column 'other'.* 97 in 'kmpl' and 3 in 'km/kg'"):
        read(beside_price(mixed(3)))
    read(saved(TABLE.assign(other=mixed(50))))
    assert "'other' is not read as numbers, because it has 50 in 'km/kg' and 50 in 'kmpl'" in printed()


@pytest.mark.parametrize("column", ["area", "price"])
@pytest.mark.parametrize(
    ("marker", "cell", "options"),
    [
        (-200, "-200.0", {}),
        ("-200.00", "-2e2", {}),
        (9999, "9,999", {}),
        (-99.5, "-99,50", {"sep": ";", "decimal": ","}),
    ],
)
def test_a_number_in_missing_matches_by_value(column, marker, cell, options):
    text = changed(column, 4, "HERE").map(lambda c: str(c).replace(".", options.get("decimal", ".")))
    found = read(saved(text.replace("HERE", cell), "a.csv", sep=options.get("sep", ",")), missing=[marker])
    torch.testing.assert_close(found, read(saved(changed(column, 4, None))), rtol=0, atol=0)


def test_a_number_in_missing_matches_a_float32_cell_and_one_with_a_unit():
    expected = read(beside_price(TABLE["area"].mask(ROOMS == 1)))
    cells = TABLE["area"].mask(ROOMS == 1, -9.9)
    for path in (beside_price(cells.astype("float32"), "a.parquet"), beside_price(cells.map("{} kg".format))):
        torch.testing.assert_close(read(path, missing=[-9.9]), expected)


def test_a_frequent_value_far_from_the_others_draws_a_hint(printed):
    claims = np.random.default_rng(0).lognormal(6, 1, 100).round(2) * (ROOMS > 3)
    read(saved(TABLE.assign(claims=claims)))
    assert "add it to `missing`" not in printed()
    read(saved(TABLE.assign(area=TABLE["area"].mask(TABLE["id"] <= 20, -200))))
    assert "-200 fills 20 cells of 'area', far from all other values" in printed()


def test_all_problems_come_in_one_message_whose_options_settle_them():
    table = changed("area", 9, "ask", TABLE.assign(sold=[f"0{n}/02/2024" for n in ROOMS]))
    path = saved(table, encoding="cp1252")
    with pytest.raises(GAPAError) as caught:
        read(path, target="rooms")
    first, *problems, last = str(caught.value).splitlines()
    assert first == "The table has 4 problems."
    causes = "is not UTF-8", "row 9 of the column 'area'", "row 2 of the column 'sold'", "target 'rooms'"
    assert all(cause in problem for cause, problem in zip(causes, problems, strict=True))
    options = eval(f"dict({last.partition(', pass ')[2].removesuffix('.')})")
    assert read(path, target="rooms", **options)[1][:, 0].tolist() == ROOMS.tolist()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_problem_that_no_option_settles_does_not_hide_the_next():
    text = changed("area", 9, "ask").to_csv(index=False) + "1,2\n"
    with pytest.raises(GAPAError, match=r"(?s)1\. .*row 102 .*2\. .*'ask'.*Correct problem 1\. Then"):
        read(written(text))


def test_wrong_names_do_not_hide_the_cells_problems():
    with pytest.raises(GAPAError, match=r"(?s)1\. .*'town' and 'Town'.*2\. .*'romos'.*3\. .*'ask'"):
        read(saved(changed("area", 9, "ask").assign(Town="x")), ignore="romos")


def test_a_file_to_predict_is_searched_to_its_end(monkeypatch):
    monkeypatch.setattr(files, "CHUNK_CELLS", 1)
    new = changed("area", 1090, "ask", changed("area", 5, "tbd", houses(1100))).drop(columns="rooms")
    data = TableDataModule(saved(TABLE), target="price", predict_path=saved(new, "new.csv"))
    with pytest.raises(GAPAError, match=r"(?s)1\. .*named 'rooms'.*2\. .*row 5 .*3\. .*row 1090 "):
        list(data.predict_dataloader())


def test_a_later_file_is_offered_no_change_of_a_columns_role():
    other = [f"{area} acres" if row else "5 ha" for row, area in enumerate(TABLE["area"])]
    data = TableDataModule(saved(TABLE), target="price", test_path=saved(TABLE.assign(area=other), "b.csv"))
    with pytest.raises(GAPAError, match="mixes units") as caught:
        data.test_dataloader()
    assert "ignore" not in str(caught.value) and "categorical" not in str(caught.value)


def test_a_number_among_dates_is_not_proposed_as_missing_since_other_columns_hold_it_too():
    with pytest.raises(GAPAError, match=r"row 9 of the column 'sold' holds '3'.* pass ignore=\['sold'\]\.$"):
        read(saved(changed("sold", 9, 3)))


def test_lists_among_numbers_are_not_taken_for_units():
    with pytest.raises(GAPAError, match="holds '1, 2', which is not a number"):
        read(saved(changed("area", 9, "1, 2")))
