import os
import re
import subprocess
import sys

import pytest

from tests.served import ECHO

# For a longer search: FUZZ_EXAMPLES=500 pytest -m slow -s tests/http/test_openapi.py
EXAMPLES = os.environ.get("FUZZ_EXAMPLES", "10")
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "unsupported_method",
    "use_after_free",
]
# On /predict these two are outcomes of a job. A fault of the server is a problem document, which fails other checks.
SETTINGS = """
[[operations]]
include-path = "/predict"
checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "500", "504"]
"""


@pytest.mark.slow
def test_generated_requests_get_only_documented_replies(serve, tmp_path):
    server = serve(ECHO)
    (tmp_path / "schemathesis.toml").write_text(SETTINGS)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--url", server.url]
    command += ["--seed", "1", "--max-examples", EXAMPLES, "--checks", ",".join(CHECKS), "--no-color"]
    command += ["--generation-database", "none", "--suppress-health-check", "all", "--request-timeout", "60"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"no_proxy": "*"})
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    assert int(re.search(r"(\d+) generated", run.stdout)[1]) > 100
    assert "Traceback" not in server.log
