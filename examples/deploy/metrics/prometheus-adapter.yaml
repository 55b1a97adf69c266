# Values for the prometheus-adapter Helm chart, which gives the queue's depth to the autoscaler.
rules:
  external:
    - seriesQuery: pipeline_queue_depth{namespace!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
      # Every server exports the depth of the same queue, so a sum would count it once for each.
      metricsQuery: max by (app, stage) (<<.Series>>{<<.LabelMatchers>>})
