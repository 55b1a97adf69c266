"""The model's files. Only files named predictor_N.py are stages, and they can import their neighbours."""

from huggingface_hub import hf_hub_download, try_to_load_from_cache

MODEL = "Xenova/all-MiniLM-L6-v2"


def fetch(name):
    """Looks in the cache first, so that a restart neither needs the network nor waits for it."""
    cached = try_to_load_from_cache(MODEL, name)
    return cached if isinstance(cached, str) else hf_hub_download(MODEL, name)
