import hashlib
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gapa_lightning.datamodules import AirlineDataModule, TaxiDataModule, YearDataModule
from gapa_lightning.datamodules.download import Source, data_folder, fetch
from gapa_lightning.errors import GAPAError

CONTENT = b"0123456789" * 20_000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        if self.path == "/gone":
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write({"/whole": CONTENT, "/cut": CONTENT[:70_000], "/changed": CONTENT[::-1]}[self.path])


@pytest.fixture(autouse=True)
def _no_proxy():
    os.environ["no_proxy"] = "127.0.0.1"


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = 0
        server.source = lambda page: Source(
            "set/rows.csv", f"http://127.0.0.1:{server.server_port}/{page}", SHA256
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_file_is_downloaded_once_with_a_progress_bar(server, tmp_path, capsys):
    file = fetch(server.source("whole"), tmp_path)
    assert "rows.csv: 100%" in capsys.readouterr().err
    assert fetch(server.source("whole"), tmp_path) == file == tmp_path / "set/rows.csv"
    assert file.read_bytes() == CONTENT and files(tmp_path) == [file] and server.requests == 1


@pytest.mark.parametrize(("page", "cause"), [("cut", "checksum"), ("changed", "checksum"), ("gone", "404")])
def test_a_failed_download_leaves_no_file(server, tmp_path, page, cause):
    with pytest.raises(GAPAError, match=cause):
        fetch(server.source(page), tmp_path)
    assert files(tmp_path) == []


def test_a_folder_that_cannot_be_written_names_the_option(server, tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(GAPAError, match="GAPA_DATA_DIR chooses another folder"):
        fetch(server.source("whole"), tmp_path / "taken")


@pytest.mark.parametrize("module", [AirlineDataModule, TaxiDataModule, YearDataModule])
def test_offline_the_error_says_which_file_to_put_where_and_no_sample_stands_in(module, tmp_path):
    for sample in ("year/YearPredictionMSD_sample.txt", "taxi/yellow_tripdata_2018-2020_sample.parquet"):
        (tmp_path / sample).parent.mkdir()
        (tmp_path / sample).touch()
    data = module(data_dir=tmp_path)
    # A port that is bound but not listening refuses connections.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        data.source = Source(module.source.name, f"http://127.0.0.1:{closed.getsockname()[1]}/", SHA256)
        with pytest.raises(GAPAError) as error:
            data.prepare_data()
    assert data.source.url in str(error.value)
    assert f"put it at {tmp_path / module.source.name}" in str(error.value)


def test_the_folder_is_the_option_then_the_environment_then_the_cache(tmp_path):
    os.environ.update(GAPA_DATA_DIR=str(tmp_path / "environment"), XDG_CACHE_HOME=str(tmp_path))
    assert data_folder(tmp_path / "option") == tmp_path / "option"
    assert data_folder(None) == tmp_path / "environment"
    del os.environ["GAPA_DATA_DIR"]
    assert data_folder(None) == tmp_path / "gapa-lightning"


def test_missing_local_files_are_named(tmp_path):
    with pytest.raises(GAPAError, match=r"no file at absent\.csv"):
        AirlineDataModule(path="absent.csv").prepare_data()
    with pytest.raises(GAPAError, match=r"no sample at .*YearPredictionMSD_sample\.txt"):
        YearDataModule(sample=True, data_dir=tmp_path).prepare_data()
