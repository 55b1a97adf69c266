root_path: /ml/chaos
api_keys: [operator]
worker_keys: [chaos]
webhook_hosts: [127.0.0.1]
pipelines: {graph: ./graph, chat: ./chat}
teams:
  red: {keys: [red], share: 3}
  blue: {keys: [blue], queued: 40}  # A run scales it with its callers.
