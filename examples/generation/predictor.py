"""A prompt in, its continuation out, a token at a time. Each job has its own length and temperature."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline import End

MODEL = "distilbert/distilgpt2"
LONGEST = 512  # Tokens in a prompt, and again in its continuation.

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", truncation_side="left")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)


def pick(logits, temperature):
    if not temperature:
        return int(logits.argmax())
    return int(torch.multinomial(((logits - logits.max()) / temperature).softmax(-1), 1))


@torch.inference_mode()
def predictor(inputs, params):
    limits = [own.get("max_new_tokens", 32) for own in params]
    temperatures = [own.get("temperature", 0) for own in params]
    if not all(type(limit) is int and 1 <= limit <= LONGEST for limit in limits) or min(temperatures) < 0:
        raise ValueError(f"max_new_tokens must be from 1 to {LONGEST}, and temperature 0 or more")

    prompts = [prompt or tokenizer.eos_token for prompt in inputs]
    tokens = tokenizer(prompts, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt").to(device)
    ids, mask, cache = tokens.input_ids, tokens.attention_mask, None
    going = list(range(len(inputs)))  # For each row of the tensors, its input.
    made, sent = [[] for _ in inputs], [0] * len(inputs)
    while going:
        positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        step = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        rows = []
        for row, i in enumerate(going):
            made[i].append(pick(step.logits[row, -1], temperatures[i]))
            text = tokenizer.decode(made[i], skip_special_tokens=True)
            is_last = len(made[i]) == limits[i] or made[i][-1] == tokenizer.eos_token_id
            if len(text) > sent[i] and (is_last or not text.endswith("\ufffd")):  # A character can span tokens.
                yield i, text[sent[i] :]
                sent[i] = len(text)
            if is_last:
                yield i, End(text)  # Its caller is answered now, while the others go on.
            else:
                rows.append(row)
        going, cache = [going[row] for row in rows], step.past_key_values
        cache.batch_select_indices(rows)
        ids = torch.tensor([made[i][-1:] for i in going], device=device)
        mask = torch.nn.functional.pad(mask[rows], (0, 1), value=1)
