pipelines:   # each name is also its `model`
  embed: ./embed
  rerank: ./rerank
  chat: ./chat
