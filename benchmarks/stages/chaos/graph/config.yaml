version: f0_0
keep_results: 24h  # Every job is read again at the end, however long the run took.
stages:
  # Above what the faults themselves can use up, so that any good input that fails is the server's fault.
  default: {timeout: 4s, attempts: 5, validate: true}
  predictor_2: {workers: 0, concurrency: 4}
  predictor_3: {after: [predictor_1]}
  predictor_4: {after: [predictor_2, predictor_3]}
  predictor_5: {after: [input, predictor_4], rate_limit: 200 calls/s}
