from tests.cli.conftest import cli  # noqa: F401 - a fixture, for the commands that only talk to a running server
