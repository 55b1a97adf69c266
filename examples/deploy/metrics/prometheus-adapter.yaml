# Values for the prometheus-adapter Helm chart, which gives each stage's wanted workers to the autoscaler.
rules:
  external:
    - seriesQuery: pipeline_workers_wanted{namespace!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
      # Every server exports its figure for the same stage, so a sum would count it once for each.
      metricsQuery: max by (app, pipeline, stage) (<<.Series>>{<<.LabelMatchers>>})
