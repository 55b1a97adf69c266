"""The examples in docs/python.md run."""

import re
from pathlib import Path

from tests.client.model import FIRST

PAGE = (Path(__file__).parents[2] / "docs" / "python.md").read_text()


def test_each_example_runs(serve, capsys):
    server = serve(FIRST, config={"stages": {"default": {"batch_size": 16}}})

    for source in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        source = source.replace("http://localhost:8080", server.url).replace("my-model", str(server.folder))
        assert "localhost" not in source
        exec(source, {})

    printed = capsys.readouterr().out.splitlines()
    assert printed[99:] == [
        "text 99",
        "['a', 'b']",
        "['c', 'd']",
        "['a', None]",
        "1 predictor_1 predictor_error ValueError: no bad",
        "['one', 'two']",
    ]
