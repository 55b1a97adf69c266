"""Writes the labels on the picture, which the server turns into a file of the job."""

from PIL import ImageDraw


def annotate(picture, labels):
    text = "\n".join(f"{label['score']:.0%} {label['label']}" for label in labels)
    ImageDraw.Draw(picture).text((8, 8), text, "white", font_size=18, stroke_width=2, stroke_fill="black")
    return {"labels": labels, "picture": picture}


def predictor(inputs):
    return [annotate(picture, labels) for picture, labels in inputs]
