# Servers that share an index all export the same totals. So each query first takes the `max` over instances,
# and only then adds anything up. The label `pipeline` is there only on a server of several.
groups:
  - name: pipeline
    rules:
      - alert: PipelineServerDown
        # The second line is for discovered targets: a pod that is gone has no `up` at all.
        expr: |
          up{job=~"pipeline.*"} == 0
            or (group by (job) (max_over_time(up{job=~"pipeline.*"}[1d])) unless group by (job) (up))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.instance "The server" }} of {{ $labels.job }} cannot be scraped.'
          description: The server is down, has lost its index, or refuses Prometheus's key.

      - alert: PipelineIsNotServed
        expr: min by (job, pipeline) (pipeline_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} of {{ $labels.job }} could not be loaded, or has lost its index."
          description: The other pipelines go on. `pipeline status` says why.

      - alert: PipelineStageHasNoWorker
        # A stage that was unloaded for want of work wants none.
        expr: |
          max by (job, pipeline, stage) (sum by (job, pipeline, instance, stage) (pipeline_workers{state!="loading"})) == 0
            unless max by (job, pipeline, stage) (pipeline_workers_wanted) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.stage }} of {{ or $labels.pipeline $labels.job }} has no loaded worker."
          description: Nothing gets past it. `pipeline status` has the notices that say why.

      - alert: PipelineQueueIsOld
        expr: max by (job, pipeline, stage) (pipeline_queue_oldest_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Inputs wait over 5 minutes for {{ $labels.stage }} of {{ or $labels.pipeline $labels.job }}."
          description: The page at / names the bottleneck, and the setting that would widen it.

      - alert: PipelineStageIsSaturated
        expr: |
          max by (job, pipeline, stage) (rate(pipeline_busy_seconds_total[10m]) / rate(pipeline_up_seconds_total[10m])) > 0.9
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.stage }} of {{ or $labels.pipeline $labels.job }} is over 90% busy."
          description: More traffic would queue there. Raise its `workers` or `max_workers`.

      - alert: PipelineJobsFail
        # The part after `and` leaves out callers' mistakes: the other failed inputs must be enough to explain it.
        expr: |
          max by (job, pipeline) (rate(pipeline_jobs_total{status="failed"}[5m]))
            / sum by (job, pipeline) (max by (job, pipeline, status) (rate(pipeline_jobs_total[5m]))) > 0.05
          and
          (
            sum by (job, pipeline) (max by (job, pipeline, stage) (rate(pipeline_records_total{outcome="failed"}[5m])))
              - sum by (job, pipeline) (max by (job, pipeline, stage) (rate(pipeline_invalid_inputs_total[5m])))
          ) / sum by (job, pipeline) (max by (job, pipeline, status) (rate(pipeline_jobs_total[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the jobs of {{ or $labels.pipeline $labels.job }} fail."
          description: "`pipeline jobs list --status failed` lists them, and `pipeline jobs show` has the tracebacks."

      - alert: PipelineJobsTimeOut
        expr: max by (job, pipeline) (increase(pipeline_jobs_total{status="timed_out"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Jobs of {{ or $labels.pipeline $labels.job }} wait past their queue_timeout."
          description: Widen the bottleneck, and then retry them.

      - alert: PipelineWorkersKeepDying
        expr: |
          sum by (job, pipeline, stage) (
            max by (job, pipeline, stage, reason) (increase(pipeline_worker_restarts_total{reason!="stopped"}[15m]))
          ) > 3.5
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.stage }} of {{ or $labels.pipeline $labels.job }} keep dying."
          description: Four or more crashed, hung or ran out of memory in 15 minutes. The log says which.

      - alert: PipelineTeamIsRefused
        expr: max by (job, pipeline, team, quota) (increase(pipeline_team_refusals_total[5m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.team }} keeps reaching its `{{ $labels.quota }}` at {{ or $labels.pipeline $labels.job }}."
          description: Its jobs get status 429. Ask the team to slow down, or raise its quota.
