import re
import traceback
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pipeline.core.config import Config, Limits, Rate, StageConfig
from pipeline.core.errors import SetupError
from pipeline.core.settings.keys import flatten, schema
from pipeline.core.settings.load import load_config
from pipeline.core.stage_discovery import Folder

REPOSITORY = Path(__file__).parents[2]
STAGES = ("predictor_1", "predictor_2")
KEYS = flatten(schema(Folder("/", "/", STAGES)))
SECRET = "s3cr3t"


@pytest.fixture
def load(tmp_path):
    def load(text=None, flags=None, **environ):
        if text is not None:
            (tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(Folder(str(tmp_path), str(tmp_path / "predictors"), STAGES), flags or {}, environ)

    return load


@pytest.fixture
def defaults(tmp_path):
    return Config(state=str(tmp_path / ".pipeline"), stages=dict.fromkeys(STAGES, StageConfig()))


@pytest.mark.parametrize("text", [None, "", "# a\n", "---\n", "{}", "limits:\nstages:\n  default:\ncors_origins:\n"])
def test_nothing_set_gives_the_defaults(load, defaults, text):
    assert load(text) == defaults


def test_the_schema_has_exactly_the_fields_of_the_config():
    assert set(schema(Folder("/", "/", STAGES))) == set(Config.__struct_fields__) - {"listed_as"}
    assert {path[-1] for path in KEYS if path[0] == "limits"} == set(Limits.__struct_fields__)
    assert {path[-1] for path in KEYS if path[0] == "stages"} == set(StageConfig.__struct_fields__)


def test_the_example_file_shows_every_key_with_its_default(load, defaults):
    text = (REPOSITORY / "config.yaml").read_text()
    uncommented = re.sub(r"(?m)^# (?= *\w+:)", "", text)
    assert load(text) == load(uncommented) == defaults
    assert set(re.findall(r"(?m)^ *(\w+):", uncommented)) >= {path[-1] for path in KEYS}


def test_the_docs_give_every_key_with_its_default(load, defaults):
    page = (REPOSITORY / "docs/configuration.md").read_text()
    rows = dict(re.findall(r"(?m)^\| `([\w.]+)` \| `(.+?)` \|", page))
    assert set(rows) == {path[-1] if path[0] == "stages" else ".".join(path) for path in KEYS}
    for name, value in rows.items():
        path = ["stages", "default", name] if name in StageConfig.__struct_fields__ else name.split(".")
        assert load("".join(f"{{{part}: " for part in path) + value + "}" * len(path)) == defaults
    assert load(re.search(r"(?s)```yaml\n(.*?)```", page)[1], API_KEY="k").api_keys == ("k",)
    assert load("", **dict(re.findall(r"(?m)^(PIPELINE_\w+)=(.*)", page))).stages["predictor_2"].workers == 4


def test_a_stage_adds_to_the_default_variables_and_they_stay_as_written(load):
    text = "stages:\n  default: {env: {A: no, a: 1e-3, B: x}}\n  predictor_2: {env: {B: 'y,z=${V}', C: }, devices: []}"
    stage = load(text, V="v").stages["predictor_2"]
    assert dict(stage.env) == {"A": "no", "a": "1e-3", "B": "y,z=v", "C": ""}
    assert stage.devices == ()
    assert load("", PIPELINE_STAGES_DEFAULT_ENV="A=1,B=").stages["predictor_2"].env == (("A", "1"), ("B", ""))


def test_flags_beat_variables_which_beat_the_file(load):
    assert load("port: 1", {"port": None}).port == 1
    assert load("port: 1", {"port": None}, PIPELINE_PORT="2").port == 2
    assert load("port: 1", {"port": 0}, PIPELINE_PORT="2").port == 0


def test_a_stage_overrides_default_key_by_key(load):
    text = "stages:\n  predictor_2: {workers: 3, batch_size: auto}\n  default: {batch_size: 8}"
    assert list(load(text, PIPELINE_STAGES_DEFAULT_WORKERS="2").stages.items()) == [
        ("predictor_1", StageConfig(workers=2, batch_size=8)),
        ("predictor_2", StageConfig(workers=3)),
    ]


@pytest.mark.parametrize("default", ["{}", "{max_batch_size: 16}"])
def test_a_batch_size_beats_a_ceiling_that_was_not_set_for_it(load, default):
    stage = load(f"stages: {{default: {default}, predictor_2: {{batch_size: 512}}}}").stages["predictor_2"]
    assert (stage.batch_size, stage.max_batch_size) == (512, 512)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        *[("drain", text, 90) for text in ("90", "'90'", "1.5m", "1m30s", "1 Min 30 Sec", "9E1")],
        *[("drain", text, 0.001) for text in ("1e-3", "1ms", "1MS", ".001s")],
        ("drain", "1d", 86400),
        *[("port", text, 755) for text in ("0755", '"755"', "755.0", "7_55", "!!int 755", "755\t# tab")],
        *[("open", text, False) for text in ("no", "Off", "'false'", "0")],
        *[("open", text, True) for text in ("YES", "True")],
        ("durability", "Power", "power"),
        ("host", "'[::1]'", "::1"),
        ("host", "LocalHost", "localhost"),
        *[("root_path", text, "/a/B") for text in ("a/B", "/a/B/", "//a//B")],
        *[("root_path", text, "") for text in ("/", "", "null")],
        ("api_keys", "[0755, 1e3, 1:30, no, 1_0, 0x1F, 1.10]", ("0755", "1e3", "1:30", "no", "1_0", "0x1F", "1.10")),
        ("api_keys", "a, b,", ("a", "b")),
        ("cors_origins", "[HTTPS://A.test:443/, 'http://[::1]:81']", ("https://a.test", "http://[::1]:81")),
        ("cors_origins", "https://bücher.test", ("https://xn--bcher-kva.test",)),
        ("cors_origins", "'*'", ("*",)),
    ],
)
def test_values_are_read_as_meant(load, name, text, value):
    assert getattr(load(f"{name}: {text}"), name) == value


@pytest.mark.parametrize(("text", "size"), [("1e3", 1000), ("64MB", 64 * 10**6), ("64 mib", 2**26), ("1.5kB", 1500)])
def test_sizes(load, text, size):
    assert load(f"limits: {{body: {text}}}").limits.body == size


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("50/s", Rate(0.02)),
        ("3000/m", Rate(0.02)),
        ("100 / Hour", Rate(36.0)),
        ("0.5/s", Rate(2.0)),
        ("10 inputs/5s", Rate(0.5)),
        ("50 calls/s", Rate(0.02, counts_calls=True)),
        ("1 call per minute", Rate(60.0, counts_calls=True)),
        ("none", None),
        ("null", None),
    ],
)
def test_rates(load, text, rate):
    assert load(f"stages: {{default: {{rate_limit: {text}}}}}").stages["predictor_1"].rate_limit == rate


@pytest.mark.parametrize(
    "text", ["fast", "50", "0/s", "-5/s", "5/0s", "50/2", "5/week", "50 tokens/s", "3,000/m", "3.000/m", "1e999/s"]
)
def test_a_bad_rate_is_refused_with_examples(load, text):
    with pytest.raises(SetupError, match=r"line 3: stages.default.rate_limit expects a rate .* 50 calls/s.*; got"):
        load(f"stages:\n  default:\n    rate_limit: {text}")


@pytest.mark.parametrize("text", ["0", "1025", "auto", "1.5"])
def test_a_bad_concurrency_is_refused_with_its_range(load, text):
    with pytest.raises(SetupError, match="concurrency expects a whole number from 1 to 1024"):
        load(f"stages: {{default: {{concurrency: {text}}}}}")


def test_concurrency_cannot_be_combined_with_ranks(load):
    text = "stages:\n  default: {concurrency: 8}\n  predictor_2: {ranks: 2%s}"
    with pytest.raises(SetupError, match="line 2: predictor_2 has a concurrency of 8 and 2 ranks"):
        load(text % "")
    assert load(text % ", concurrency: 1").stages["predictor_1"].concurrency == 8


def test_state_is_absolute(load, tmp_path):
    assert load("state: a/../no").state == str(tmp_path / "no")
    assert load("state: ~/jobs", HOME="/home/a").state == "/home/a/jobs"
    assert load("state: /$${A}/${B}", B="b").state == "/${A}/b"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nprot: 1", "line 2: 'prot' is no key; did you mean port"),
        ("limits:\n  bdy: 1", "line 2: 'bdy' is no key of limits; did you mean body"),
        ("colour: red", "line 1: 'colour' is no key"),
        ("index: mysql://host/db", "line 1: index expects sqlite, or a URL"),
        ("stages: {default: {devices: [gpu]}}", "devices expects a list of GPU numbers"),
        ("stages: {default: {env: {A B: 1}}}", "env expects lines of `NAME: value`"),
        ("api_keys: [a]\nworker_keys: [a]", "line 2: a key is among both"),
        ("workers: 2", "line 1: workers belongs under stages.default"),
        ("limits:\n  port: 2", "line 2: port belongs at the top level"),
        ("stages:\n  predictor_22: {workers: 2}", "line 2: 'predictor_22' is no stage; did you mean predictor_2"),
        ("port: 1\nPort: 2", "line 2: 'port' is already set on line 1"),
        ("port: 65536", "line 1: port expects a whole number from 0 to 65535; got '65536'"),
        ("port: no", "port expects a whole number"),
        ("port:", "got nothing"),
        ("port: [1]", "got a list"),
        ("limits: 5", "limits expects lines of `key: value`"),
        ("limits: {queued: 10.000}", "no comma, point or space"),
        ("drain: 1:30", "minutes or hours"),
        ("drain: 1,5s", "not a comma"),
        *[(f"drain: {text}", "drain expects") for text in ("-1", ".inf", "nan", "1e999", "5 weeks", "1h30")],
        ("stages: {default: {workers: -1}}", "from 0 to"),
        ("stages: {default: {timeout: 0}}", "above zero"),
        ("stages: {default: {batch_size: 9, max_batch_size: 8}}", "below the batch_size of predictor_1"),
        *[(f"host: {text}", "no scheme and no port") for text in ("localhost:80", "0", "''")],
        *[(f"root_path: {text}", "path of a URL") for text in ("https://a.test/b", "/a/../b", "/a?b")],
        *[(f"cors_origins: {text}", "an origin") for text in ("a.test", "https://a.test/b", "https://*.a.test")],
        ("cors_origins:\n  - *", "line 2.*needs quotes"),
        ('state: "\\ud800"', "this locale can spell"),
        ("```yaml\nport: 1\n```", "line 1.*Markdown fence"),
        ("state: .", "a folder of its own"),
        ("state: \u201cjobs\u201d", "curly quotes"),
        ("state: café".encode("cp1252"), "line 1.*not UTF-8"),
        ("state: ${NOWHERE}", "line 1: the variable NOWHERE is not set"),
        ("state: ${A:-b}", "no form with a default"),
        ("state: !include a", "tags are not read"),
        ("limits:\n\tbody: 1", "line 2.*tab"),
        ("port: 1\n---\nport: 2", "line 3: a second YAML document"),
        ("limits: &a {<<: *a}", "into itself"),
        pytest.param("port: " + "[" * 600, "nested too deeply", id="nested"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, message):
    with pytest.raises(SetupError, match=rf"config\.yaml.*{message}"):
        load(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(load, encoding, newline):
    text = "# Café… 5 €\nPORT:\t81 \nLimits:\n\t\n  Body: 1kb\nkeep-results: 2M\n".replace("\n", newline)
    assert load(text.encode(encoding)) == load("{port: 81, limits: {body: 1000}, keep_results: 120}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\x1a", "\0\0"])
def test_files_that_were_joined_or_end_in_padding(load, encoding, ending):
    joined = "\ufeffport: 81\r\n".encode(encoding) + f"drain: 2\r\n{ending}".encode(encoding)
    assert load(joined) == load("{port: 81, drain: 2}")


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('"a\tb"', "a\tb"),
        ("'\t'\t# A tab.", "\t"),
        ('"a\\\tb"', "a\tb"),
        ("a\tb\t", "a\tb"),
        ('"a:\xa0b,\xa0c"', "a:\xa0b,\xa0c"),
        ('"\ue000 $${A}"', "\ue000 ${A}"),
        ("|\n        \ta\tb  \n        # c\t\n", "\ta\tb  \n# c\t\n"),
    ],
)
def test_a_value_keeps_its_white_space(load, written, value):
    config = load(f"stages:\n  default:\n    env:\n      NAME:\t{written}")
    assert config.stages["predictor_1"].env == (("NAME", value),)


def test_indentation_copied_from_a_web_page(load):
    assert load("limits:\n\xa0\xa0inputs:\xa05").limits.inputs == 5


def test_anchors_and_merge_keys(load):
    text = "stages:\n  predictor_1: &a {workers: 2, attempts: 5}\n  predictor_2: {workers: 3, <<: [*a, {attempts: 9}]}"
    assert load(text).stages["predictor_2"] == StageConfig(workers=3, attempts=5)


@pytest.mark.parametrize("name", ["config.yml", "Config.yaml", "config.yaml.txt", "predictors/config.yaml"])
def test_settings_in_the_wrong_file_are_not_ignored(load, tmp_path, name):
    (tmp_path / "predictors").mkdir()
    (tmp_path / name).write_text("port: 1")
    with pytest.raises(SetupError, match=f"{name} would be ignored"):
        load()


def test_a_model_may_have_its_own_config_among_the_predictors(load, defaults, tmp_path):
    (tmp_path / "predictors").mkdir()
    (tmp_path / "predictors/config.yaml").write_text("layers: 6\nstages: 4")
    assert load() == defaults


def test_variables_of_other_programs_are_ignored(load, defaults):
    theirs = {"ID": "7", "STAGE": "test", "STATUS": "ok", "PORT": "tcp://10.0.0.1:80", "SERVICE_HOST": "10.0.0.1"}
    assert load(**{f"PIPELINE_{name}": text for name, text in theirs.items()}, PIPELINE_HOST="") == defaults


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("PIPELINE_PORT", "port expects a whole number"),
        ("PIPELINE_STATE", "bare word"),
        ("PIPELINE_API_KEY", "did you mean PIPELINE_API_KEYS"),
        ("PIPELINE_LIMITS_BOD", "did you mean PIPELINE_LIMITS_BODY"),
        ("PIPELINE_STAGES_PREDICTOR_7_WORKERS", r"did you mean PIPELINE_STAGES_PREDICTOR_\d_WORKERS"),
    ],
)
def test_a_bad_variable_is_named(load, name, message):
    with pytest.raises(SetupError, match=f"^{name}.*{message}"):
        load(**{name: "running"})


def test_a_reference_works_unquoted_and_cannot_add_structure(load):
    assert load("api_keys: [${PIPELINE_API_KEY}]  # ${UNSET}", PIPELINE_API_KEY="a]#${B}\n").api_keys == ("a]#${B}",)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "localhost.example.com"])
def test_a_reachable_host_needs_keys_or_open(load, host):
    with pytest.raises(SetupError, match=r"^--host.*api_keys.*open: true"):
        load("", {"host": host})
    assert load("open: true", {"host": host}).host == load("api_keys: [a]", {"host": host}).host == host


@pytest.mark.parametrize("text", ["${K}", "['${K}']", "[a, '${K}']", "", "''", "[null]", "none", "false", "[$K]"])
def test_a_key_that_is_missing_never_opens_the_server(load, text):
    with pytest.raises(SetupError, match="line 1: api_keys"):
        load(f"api_keys: {text}", K="")


@pytest.mark.parametrize("text", ["", " ", ","])
def test_an_empty_variable_does_not_remove_the_keys(load, text):
    with pytest.raises(SetupError, match=r"^PIPELINE_API_KEYS.*empty"):
        load("api_keys: [a]", PIPELINE_API_KEYS=text)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "api_keys: [K",
            "api_keys: 'K",
            "api_keys: [*K]",
            "api_keys: !K",
            "api_keys: !K!a b",
            "api_keys: [&K a, &K b]",
        ),
        *("api_keys: [K K]", "api_keys: {K: a}", "api_keys:K", "{api_keys:K}", "{api_keys: a, K}", "api_key: K"),
        *("port: 1\n  - K", "api_keys:\nK", "api_keys: K\napi_keys: K", "port: ${KEY}", "api_keys: K\x01"),
        "api_keys: [&a K]\nport: *a",
    ],
)
def test_no_message_shows_a_key(load, text):
    with pytest.raises(SetupError) as caught:
        load(re.sub(r"\bK\b", SECRET, text), KEY=SECRET)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


NAMES = sorted({name for path in KEYS for name in path})
PIECES = [*"\n\t :,-[]{}#'\"!|>?%~/\\.019e", "\n  ", ": ", "&a ", "*a", "<<: ", "${A}", "ms", "MB", "http://", '"\\U']
TEXTS = st.lists(st.sampled_from(PIECES) | st.sampled_from(NAMES) | st.text(max_size=2), max_size=12).map("".join)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(path=st.sampled_from(sorted(KEYS)), text=TEXTS, data=st.binary(max_size=20))
def test_any_input_gives_a_config_or_a_setup_error(load, path, text, data):
    nested = "".join(f"\n{' ' * depth}{name}: " for depth, name in enumerate(path)) + text
    variable = {"PIPELINE_" + "_".join(path).upper(): text}
    for content, environ in ((text, {}), (data, {}), (nested, {"A": text}), ("", variable)):
        try:
            config = load(content, **environ)
        except SetupError as error:
            assert re.search(r"config\.yaml|PIPELINE_", str(error))
        else:
            assert tuple(config.stages) == STAGES
