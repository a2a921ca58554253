import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningDataModule

from gapa_lightning.datamodules import (
    AirlineDataModule,
    FlightsDataModule,
    TaxiDataModule,
    ToyDataModule,
    YearDataModule,
)
from gapa_lightning.errors import GAPAError

PRESETS = Path(__file__).parents[2] / "datamodules"

AIRLINE = """\
,ArrDelay,DepTime,ArrTime,Carrier,Month,DayofMonth,DayOfWeek,plane_age,AirTime,Distance
0,-14,2003,2211,WN,1,3,4,10,116,810
1,2,754,1002,WN,1,4,5,9,113,811
2,14,628,2400,WN,2,5,6,8,76,515
3,34,5,59,WN,3,6,7,7,77,516
4,,1829,1959,WN,4,7,1,6,78,517
"""


def splits(data):
    data.prepare_data()
    data.setup("fit")
    assert len(set(data.feature_names)) == data.splits["train"][0].shape[1]
    return data.splits


def sizes(data):
    return [len(y) for _, y in splits(data).values()]


def small_airline(text, **options):
    Path("airline").mkdir()
    Path("airline/airline.csv").write_bytes(text.encode())
    data = AirlineDataModule(**options or {"path": "airline/airline.csv"})
    data.sizes = (2, 1, 1)
    return data


def year_lines(rows):
    return "".join(
        f"{1990 + row}," + ",".join(f"{row}.{n:02}" for n in range(90)) + "\n" for row in range(rows)
    )


def trips(seconds):
    pickup = pd.Timestamp("2023-01-17 01:02:03")
    return pd.DataFrame(
        {
            "tpep_pickup_datetime": pickup,
            "tpep_dropoff_datetime": pickup + pd.to_timedelta(seconds, unit="s"),
            "passenger_count": float("nan"),
            "trip_distance": 2.5,
            "PULocationID": 161,
            "DOLocationID": 43,
            "total_amount": [float(row) for row in range(len(seconds))],
        }
    )


@pytest.mark.parametrize(
    "text",
    [
        AIRLINE,
        "\ufeff" + AIRLINE.replace("\n", "\r\n\r\n"),
        AIRLINE.replace("\n", ",\n").replace(",\n", "\n", 1),
    ],
    ids=["plain", "windows", "trailing commas"],
)
def test_airline_takes_its_first_rows_by_column_name_with_times_in_minutes(text):
    found = splits(small_airline(text, data_dir="."))
    assert found["train"][0].tolist() == [
        [1, 3, 4, 10, 116, 810, 1331, 1203],
        [1, 4, 5, 9, 113, 811, 602, 474],
    ]
    assert [y.tolist() for _, y in found.values()] == [[[-14], [2]], [[14]], [[34]]]
    assert [path.name for path in Path("airline").iterdir()] == ["airline.csv"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AIRLINE.replace("plane_age", "age"), "no column named plane_age"),
        (AIRLINE.replace(",113,", ",,"), "column AirTime of data row 2 is empty or NaN"),
        (AIRLINE.replace(",515", ",far"), "column Distance of data row 3 holds 'far'"),
        (AIRLINE.replace(",515", ",inf"), "column Distance of data row 3 holds 'inf'"),
        (AIRLINE.replace(",515", ",1,515"), "cannot be read"),
        (AIRLINE.replace(",810", ",1,810"), "cannot be read"),
        (AIRLINE.replace(",", ";"), "separated by commas"),
        ("".join(AIRLINE.splitlines(True)[:3]), "has 2 rows, but the Airline benchmark takes the first 4"),
        ("", "cannot be read"),
    ],
    ids=["name", "empty", "word", "infinite", "long row", "long first row", "semicolons", "short", "no text"],
)
def test_a_faulty_airline_file_gets_an_error_that_locates_the_fault(text, message):
    with pytest.raises(GAPAError, match=message):
        splits(small_airline(text))


def test_airline_is_the_benchmark(data_dir):
    data = AirlineDataModule(data_dir=data_dir)
    assert sizes(data) == [600_000, 100_000, 100_000]
    x, y = (torch.cat(part) for part in zip(*data.splits.values(), strict=True))
    assert x.amax(0).tolist() == [4, 31, 7, 42, 381, 2363, 1440, 1440]
    assert y.double().mean().item() == pytest.approx(9.482785)


def test_year_is_read_from_its_zip_with_the_year_as_target():
    Path("year").mkdir()
    with zipfile.ZipFile("year/yearpredictionmsd.zip", "w") as archive:
        archive.writestr("YearPredictionMSD.txt", year_lines(6))
    data = YearDataModule(data_dir=".")
    data.sizes = (3, 2, 1)
    x, y = splits(data)["val"]
    assert y.tolist() == [[1993], [1994]]
    torch.testing.assert_close(x[0], 3 + torch.arange(90) / 100)


def test_a_short_year_file_is_read_only_as_a_sample():
    Path("songs.txt").write_text(year_lines(20))
    with pytest.raises(GAPAError, match=r"has 20 rows.*515,345.*sample=True"):
        splits(YearDataModule(path="songs.txt"))
    assert splits(YearDataModule(path="songs.txt", sample=True))["test"][1].tolist() == [[2008], [2009]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n", "has 3 columns, not 91"),
        (year_lines(20)[:-100], "data row 20 is empty"),
        (year_lines(9), "9 usable rows, too few"),
    ],
    ids=["columns", "truncated", "few rows"],
)
def test_a_faulty_year_file_is_refused(text, message):
    Path("songs.txt").write_text(text)
    with pytest.raises(GAPAError, match=message):
        splits(YearDataModule(path="songs.txt", sample=True))


def test_taxi_keeps_trips_of_ten_seconds_to_five_hours_in_file_order():
    trips([9, 10, 18_000, 18_001, *[600] * 8]).to_parquet("trips.parquet")
    found = splits(TaxiDataModule(path="trips.parquet"))
    assert found["train"][0][0].tolist() == [3723, 1, 17, 1, 161, 43, 2.5, 10]
    assert [y.flatten().tolist() for _, y in found.values()] == [[1, 2, 4, 5, 6, 7, 8, 9], [10], [11]]


def test_only_the_taxi_sample_is_cleaned_and_shuffled():
    table = trips([600] * 12)
    table.loc[0, "total_amount"], table.loc[1, "trip_distance"] = 1000, 200
    table.to_parquet("trips.parquet")
    assert sizes(TaxiDataModule(path="trips.parquet")) == [10, 1, 1]
    found = splits(TaxiDataModule(path="trips.parquet", sample=True))
    assert [y.flatten().tolist() for _, y in found.values()] == [[4, 10, 6, 11, 3, 8, 9, 5], [2], [7]]


@pytest.mark.parametrize("column", ["tpep_dropoff_datetime", "total_amount"])
def test_a_missing_taxi_value_is_an_error_and_not_a_dropped_trip(column):
    table = trips([600] * 12)
    table.loc[4, column] = None
    table.to_parquet("trips.parquet")
    with pytest.raises(GAPAError, match=f"column {column} of data row 5 is empty"):
        splits(TaxiDataModule(path="trips.parquet"))


def test_taxi_needs_a_whole_parquet_file():
    trips([600] * 12).to_csv("trips.csv")
    with pytest.raises(GAPAError, match="does not hold timestamps"):
        splits(TaxiDataModule(path="trips.csv"))
    Path("cut.parquet").write_bytes(trips([600] * 12).to_parquet()[:-50])
    with pytest.raises(GAPAError, match="cannot be read"):
        splits(TaxiDataModule(path="cut.parquet"))


def test_the_real_samples_are_read(data_dir):
    assert sizes(YearDataModule(sample=True, data_dir=data_dir)) == [942, 117, 117]
    assert sizes(TaxiDataModule(sample=True, data_dir=data_dir)) == [286_097, 35_761, 35_761]
    assert sizes(TaxiDataModule(path=data_dir / "taxi/yellow_tripdata_2025-01_sample.parquet")) == [
        7_956,
        994,
        994,
    ]


def test_flights_are_complete_rows_with_every_month_in_every_split():
    data = FlightsDataModule()
    assert sizes(data) == [219_083, 27_385, 27_385]
    assert all(len(x[:, 0].unique()) == 12 for x, _ in data.splits.values())
    rows = torch.cat([torch.cat(pair, 1) for pair in data.splits.values()])
    # The file's first flight: Tuesday 1 January, 05:17 to 08:30, on a plane built in 1999.
    assert (rows == torch.tensor([1, 1, 2, 14, 227, 1400, 510, 317, 11])).all(1).sum() == 1


def test_the_toy_has_data_right_up_to_its_gap_and_none_inside():
    x, y = splits(ToyDataModule())["train"]
    edges = [x.min(), x[x < 0].max(), x[x > 0].min(), x.max()]
    assert edges == pytest.approx([-3, *ToyDataModule.gap, 3], abs=0.03)
    assert not ((x > ToyDataModule.gap[0]) & (x < ToyDataModule.gap[1])).any()
    assert (y - torch.sin(2 * x) - 0.3 * x).std().item() == pytest.approx(0.1, rel=0.1)


def test_the_toy_depends_only_on_its_own_seed():
    first, again, other = (splits(ToyDataModule(seed=seed))["test"][1] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("name", ["airline", "year", "taxi", "taxi_sample", "flights", "toy"])
def test_each_preset_builds_its_data_set(name):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(LightningDataModule, "data")
    preset = yaml.safe_load((PRESETS / f"{name}.yaml").read_text())
    data = parser.instantiate_classes(parser.parse_object({"data": preset})).data
    assert type(data).__name__ == f"{name.removesuffix('_sample').title()}DataModule"
    assert getattr(data, "sample", False) == name.endswith("_sample")
