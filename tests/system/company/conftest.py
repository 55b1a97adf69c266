import pytest
import yaml

from tests.command import run_here
from tests.served import write_folder


class Company:
    """A folder that lists pipelines."""

    def __init__(self, top, serve):
        self.top, self._serve = top, serve
        top.mkdir()

    def write(self, name, *predictors, **options):
        return write_folder(self.top / name, *predictors, **options)

    def list(self, *names, **settings):
        (self.top / "config.yaml").write_text(
            yaml.safe_dump({"pipelines": {name: f"./{name}" for name in names}} | settings, sort_keys=False)
        )

    def serve(self, **options):
        return self._serve(folder=self.top, **options)

    def command(self, *words):
        return run_here(*words, self.top)


@pytest.fixture
def company(tmp_path, serve):
    return Company(tmp_path / "company", serve)
