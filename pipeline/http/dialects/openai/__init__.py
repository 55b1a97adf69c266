"""OpenAI's routes, and Cohere's for reranking, as translations to our jobs. Start at `routes.py`."""
