# Example Prometheus alert rules for the workers' `--metrics`, scraped under the job name "shufflefl".
# Add this file to `rule_files`. `shufflefl status` on the machine that alerts names the cause.
groups:
  - name: shufflefl
    rules:
      - alert: ShuffleflWorkerSilent
        # A worker exits once its run has ended, so remove it from the job then.
        expr: up{job="shufflefl"} == 0
        for: 1m
        annotations:
          summary: "{{ $labels.instance }} has stopped, hangs or cannot be reached"
      - alert: ShuffleflWorkerHung
        expr: shufflefl_heartbeat_age_seconds > 20
        for: 30s
        annotations:
          summary: "{{ $labels.instance }} serves its metrics, but does no work"
      - alert: ShuffleflWorkerUnhealthy
        expr: shufflefl_healthy == 0
        for: 2m
        annotations:
          summary: "{{ $labels.instance }} is without its broker or its disk"
      - alert: ShuffleflNeedsAttention
        expr: shufflefl_needs_attention == 1
        for: 5m
        annotations:
          summary: "`shufflefl status --check` fails at {{ $labels.instance }}"
      - alert: ShuffleflKeyCopied
        expr: shufflefl_copied_keys > 0
        annotations:
          summary: "A client's directory was copied; the shuffler's log names the key to revoke"
      - alert: ShuffleflReportsStale
        expr: >-
          sum by (instance) (increase(shufflefl_reports_dropped_total{reason="stale"}[1h]))
          > 0.2 * sum by (instance) (increase(shufflefl_reports_applied_total[1h]))
        for: 15m
        annotations:
          summary: "Clients spend their budgets on reports that come too late"
      - alert: ShuffleflMessagesRefused
        expr: sum by (instance) (rate(shufflefl_messages_refused_total[10m])) > 1
        for: 10m
        annotations:
          summary: "Someone is sending bad messages; `shufflefl renew` replaces the clients' login"
