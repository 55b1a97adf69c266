# Above what the faults themselves can use up, so that any good input that fails is the server's fault.
stages:
  default: {timeout: 4s, attempts: 5}
  predictor_2: {workers: 2}
