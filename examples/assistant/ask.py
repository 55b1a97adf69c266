"""Answers a question about the texts in documents/. Usage: python ask.py URL QUESTION"""

import sys
from pathlib import Path

import cohere
import numpy as np
from openai import OpenAI


def main(url: str, question: str) -> None:
    client, ranker = OpenAI(base_url=f"{url}/v1", api_key="none"), cohere.ClientV2("none", base_url=url)
    texts = [path.read_text() for path in sorted(Path(__file__).with_name("documents").glob("*.txt"))]
    passages = [passage.strip() for text in texts for passage in text.split("\n\n")]

    reply = client.embeddings.create(model="embed", input=[question, *passages])
    asked, *vectors = (item.embedding for item in reply.data)
    nearest = [passages[place] for place in np.argsort(-np.dot(vectors, asked))[:4]]

    [best] = ranker.rerank(model="rerank", query=question, documents=nearest, top_n=1).results
    print(f"From: {nearest[best.index]}")

    prompt = f"{nearest[best.index]}\n\nAnswer from the text above, in one sentence. {question}"
    messages = [{"role": "user", "content": prompt}]
    for chunk in client.chat.completions.create(model="chat", messages=messages, max_tokens=60, stream=True):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
