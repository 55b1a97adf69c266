task: chat
keep_results: 24h
stages:
  default: {timeout: 30s, attempts: 5}
  predictor_1: {batch_size: 8, rate_limit: 100/s, unload_after: 2s}
  predictor_2: {batch_size: 2, gather: true, max_workers: 2}
