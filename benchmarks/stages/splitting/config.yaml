stages:
  predictor_3: {gather: true}
