# Prometheus alerts for xferkit. List this file under `rule_files`.
#
# An engine reports only while it takes steps, so an idle one's gauges keep their last values. The
# rules that read a gauge therefore leave out engines that have had no prompt.
groups:
  - name: xferkit
    rules:
      # Under MultiConnector a plugin's series may first appear with damage in it, so `all` stands in.
      - alert: XferkitDamage
        expr: |
          increase(xferkit_corrupt_total{plugin!="all"}[10m]) > 0
          or ignoring (plugin) increase(xferkit_corrupt_total{plugin="all"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Bytes failed their checksum on {{ $labels.instance }} (plugin: {{ $labels.plugin }})."
          description: No answer used them. Check that disk or link, and run `xferkit store verify`.

      - alert: XferkitTierDown
        expr: increase(xferkit_outages_total{plugin!="all"}[3m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The tier {{ $labels.plugin }} on {{ $labels.instance }} is down."
          description: What only it holds is computed again. The instance's log has the error.

      # A tier whose other changes fail is not even asked to write, but its `up` is 0.
      - alert: XferkitTierTakesNoWrites
        expr: |
          (
            increase(xferkit_failed_writes_total{plugin!="all"}[3m])
              > increase(xferkit_writes_total{plugin!="all"}[3m]) / 2
            or min without (process) (avg_over_time(xferkit_up{plugin!="all"}[3m])) < 0.5
              unless on (job, instance, engine) increase(vllm:prompt_tokens_total[3m]) == 0
          )
          unless increase(xferkit_outages_total{plugin!="all"}[3m]) > 0
          unless max without (process) (xferkit_overdue_calls{plugin!="all"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The tier {{ $labels.plugin }} on {{ $labels.instance }} answers, but fails most writes."
          description: Look for a full disk, a read-only mount, a quota, or a server that refuses writes.

      - alert: XferkitWriteBehindDrops
        expr: increase(xferkit_skipped_writes_total{plugin="all"}[3m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps records in memory that a slower tier never gets."
          description: That tier is too slow for the saves, or it is down or full.

      - alert: XferkitSavesFailing
        expr: |
          increase(xferkit_failed_saves_total{plugin="all"}[3m])
            > increase(xferkit_saves_total{plugin="all"}[3m]) / 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "No tier stores much of what {{ $labels.instance }} saves."
          description: If no tier has an alert of its own, the values are too large for its capacity.

      - alert: XferkitStalled
        expr: |
          max without (process) (
            xferkit_overdue_calls{plugin!="all"} > 0 or xferkit_quarantined_bytes{plugin!="all"} > 0
          )
          unless on (job, instance, engine) increase(vllm:prompt_tokens_total[3m]) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A call to {{ $labels.plugin }} on {{ $labels.instance }} does not return."
          description: Look for a hung mount, server or peer. Its memory returns when the call does.

      - alert: XferkitLoadsFailing
        expr: |
          increase(xferkit_lost_tokens_total{plugin="all"}[3m])
            > increase(xferkit_hit_tokens_total{plugin="all"}[3m]) / 20
          or increase(xferkit_recomputes_total{plugin="all"}[3m]) > (
            increase(xferkit_load_seconds_count{plugin="all"}[3m])
            + increase(xferkit_receive_seconds_count{plugin="all"}[3m])
          ) / 20
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} computes over 5% of what it meant to load."
          description: Loads from a tier or from a peer fail. If the log has no error, raise the capacity.

      # Only a transport has `pushes`.
      - alert: XferkitHandoffsFailing
        expr: |
          sum without (plugin) (
            increase(xferkit_failures_total{plugin!="all"}[3m]) and xferkit_pushes_total{plugin!="all"}
          )
          + sum without (plugin) (
            increase(xferkit_expiries_total{plugin="all"}[3m])
            + increase(xferkit_rejections_total{plugin="all"}[3m])
          )
          > sum without (plugin) (
            increase(xferkit_pushes_total{plugin="all"}[3m])
            + increase(xferkit_receipts_total{plugin="all"}[3m])
          ) / 20
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Hand-offs of {{ $labels.instance }} fail, expire or are refused."
          description: Check the router and the peers, with `xferkit doctor --peer`.

  - name: xferkit-proxy
    rules:
      - alert: XferkitProxyServerDown
        expr: xferkit_proxy_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The proxy {{ $labels.instance }} cannot reach its {{ $labels.role }} server {{ $labels.server }}."
          description: It sends that server's requests to the others.

      - alert: XferkitProxyPrefillsFailing
        expr: |
          sum without (way) (increase(xferkit_proxy_prompts_total{way="prefill_failed"}[3m]))
            > sum without (way) (increase(xferkit_proxy_prompts_total[3m])) / 20
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Over 5% of the prefills behind the proxy {{ $labels.instance }} fail."
          description: Decode computes those prompts itself, which delays every stream on it.

      - alert: XferkitProxyErrors
        expr: |
          sum without (route, status) (increase(xferkit_proxy_requests_total{status=~"5.."}[3m]))
            > sum without (route, status) (increase(xferkit_proxy_requests_total[3m])) / 20
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The proxy {{ $labels.instance }} fails over 5% of its requests."
          description: Its log names the servers that did not answer.
