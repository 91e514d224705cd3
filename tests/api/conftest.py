import pytest

from tests.support.daemon import running_daemon
from tests.support.scripted import ScriptedModel


@pytest.fixture
def model():
    return ScriptedModel()


@pytest.fixture
def daemon(model):
    with running_daemon(model.load, port=0, context_drafts=False) as running:
        yield running
