import gzip
import json
from pathlib import Path

import pytest

from tests.pooling.cases import write_case
from tests.support.daemon import running_daemon
from tests.support.models import tiny_model

EXPECTED = json.loads(gzip.decompress(Path(__file__).with_name("expected.json.gz").read_bytes()))


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """Every case's folder, which has the case's name, and that of a model that chats."""
    root = tmp_path_factory.mktemp("pooling")
    own = {case: write_case(case, root / case, EXPECTED[case]["shapes"]) for case in EXPECTED}
    return own | {"chat": tiny_model(root).folder}


@pytest.fixture(scope="module")
def daemon(folders):
    names = [str(folder) for folder in folders.values()]
    with running_daemon(model=names[-1], models=names) as daemon:
        yield daemon
