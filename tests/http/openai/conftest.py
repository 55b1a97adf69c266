import pytest

from tests.http.openai.models import all_ready, client_of, write_models


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    return all_ready(serve_for_module(folder=write_models(tmp_path_factory.mktemp("models"))))


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client
