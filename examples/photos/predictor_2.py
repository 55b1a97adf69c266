"""A picture in, the picture and its likeliest labels out."""

import torch
from transformers import AutoModelForImageClassification, ConvNextImageProcessorPil

MODEL = "microsoft/resnet-50"

device = "cuda" if torch.cuda.is_available() else "cpu"
processor = ConvNextImageProcessorPil.from_pretrained(MODEL)
model = AutoModelForImageClassification.from_pretrained(MODEL).to(device)


@torch.inference_mode()
def predictor(inputs):
    best = model(**processor(inputs, return_tensors="pt").to(device)).logits.softmax(-1).topk(3)
    labels = [
        [{"label": model.config.id2label[id], "score": score} for id, score in zip(ids, scores, strict=True)]
        for ids, scores in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]
    return list(zip(inputs, labels, strict=True))
