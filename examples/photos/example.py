from pathlib import Path

example = [Path("sample.jpg")]
