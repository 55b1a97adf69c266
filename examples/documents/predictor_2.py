"""A chunk in, the chunk and its embedding out. One batch holds chunks of many documents and many callers."""

import torch
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModel.from_pretrained(MODEL).to(device)


@torch.inference_mode()
def predictor(inputs):
    tokens = tokenizer(inputs, padding=True, truncation=True, max_length=256, return_tensors="pt").to(device)
    sums = (model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
    vectors = torch.nn.functional.normalize(sums).cpu().numpy()
    return [{"text": text, "embedding": vector} for text, vector in zip(inputs, vectors, strict=True)]
