groups:
  - name: plait
    rules:
      - alert: PlaitNotReady
        expr: plait_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot serve new pods; its /readyz gives the reason."
      - alert: PlaitAgentsMissing
        expr: absent(plait_ready)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No Plait agent is being scraped.
      - alert: PlaitAddressesRunningOut
        expr: plait_free_addresses < 5 and plait_ready == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value }} free pod addresses."
      - alert: PlaitNodesRefused
        expr: max(plait_refused_nodes) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes are left out of the overlay; see the NodeRefused Events."
      - alert: PlaitRepairFight
        expr: max_over_time(plait_repair_fights[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Another program on {{ $labels.instance }} keeps undoing Plait's work."
      - alert: PlaitRepairsFrequent
        expr: increase(plait_repairs_total[1h]) > 10
        labels: {severity: warning}
        annotations:
          summary: "Something keeps changing the {{ $labels.subject }} on {{ $labels.instance }}."
      - alert: PlaitRepairPaused
        expr: plait_repair_paused == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Repair has been paused on {{ $labels.instance }} for an hour."
      - alert: PlaitSettingsNotInForce
        expr: plait_settings_refused + plait_settings_pending > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not run the settings in its file; see its Events."
      - alert: PlaitPodSetupFailing
        expr: increase(plait_cni_seconds_count{verb="add", result="error"}[10m]) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pods fail to get a network on {{ $labels.instance }}."
      - alert: PlaitForgedPackets
        expr: rate(plait_dropped_packets_total{reason=~"spoofed|unknown_peer"}[10m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps dropping packets as {{ $labels.reason }}."
