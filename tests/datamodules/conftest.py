import logging

import pytest


@pytest.fixture
def printed(caplog):
    logger = logging.getLogger("lightning.pytorch")
    logger.addHandler(caplog.handler)
    yield lambda: " ".join(caplog.text.split())
    logger.removeHandler(caplog.handler)
