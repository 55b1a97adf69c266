"""The pipelines for which the sample was stored. It holds digests of their texts, so no character may change."""

import textwrap

SERVED = {
    "predictor_1.py": """
        from pathlib import Path

        from pipeline import Many

        def predictor(inputs):
            return [Many(v) if type(v) is list else v if isinstance(v, Path) else v + "1" for v in inputs]

        def predictor_named(inputs):
            return [text + "n" for text in inputs]
    """,
    "predictor_2.py": """
        def predictor(inputs, params):
            return [(v if type(v) is str else v.read_text()) + own.get("mark", "2") for v, own in zip(inputs, params)]
    """,
    "predictor_3.py": """
        def predictor(inputs):
            return [(v if type(v) is str else v.name) + "3" for v in inputs]
    """,
    "predictor_4.py": """
        def predictor(inputs):
            texts = ["+".join(x[name] for name in sorted(x)) for x in inputs]
            return [[float(len(text))] if text.startswith("embed") else text for text in texts]
    """,
    "config.yaml": """
        task: embeddings
        name: sample
        job_log: 0
        api_keys: [operator-key]
        webhook_hosts: [receiver.invalid]
        notice_webhook: http://receiver.invalid/notice
        teams:
          search: {keys: [search-key], share: 2}
          slow: {keys: [slow-key], rate_limit: 2/h}
        stages:
          predictor_2: {rate_limit: 1000/s}
          predictor_3: {after: [predictor_1]}
          predictor_4: {after: [predictor_2, predictor_3]}
    """,
}
"""Each branch adds its number to a text, and the join puts a + between them. The writer added A, B and C instead."""

BEFORE_THE_RELOAD = SERVED | {"predictor_4.py": SERVED["predictor_4.py"].replace('"+"', '"-"')}
FOLDER = "/srv/model"
"""Where the kept code says that it came from."""
HARDWARE = "2 x sample"

RUN = {
    "predictor_1.py": """
        import os

        def predictor(inputs):
            return [f"{text} {os.environ['MARK']}" for text in inputs]
    """,
    "predictor_2.py": """
        import os

        from pipeline import Retry

        def predictor(inputs):
            if os.environ["MARK"] == "stored" and "late stored" in inputs:
                print("putting it off")
                return [Retry(0.1) for _ in inputs]
            return [f"{text} {os.environ['MARK']}" for text in inputs]
    """,
}
RUN_WORDS = ["--input", "rows.txt", "--output", "new.jsonl", "--params", '{"top": 3}', "--reuse", "old.parquet"]


def write_model(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(textwrap.dedent(text))
    return folder
