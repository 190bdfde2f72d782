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
      # This is for a target that is still listed. It counts as an agent if it was one within a day.
      - alert: PlaitAgentDown
        expr: up == 0 and on (job, instance) last_over_time(plait_ready[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer."
      # This is also for one that is not: the other agents know how many nodes there are. The median passes over an
      # agent whose list is stale, and the minimum over nodes that have only just joined. An agent
      # counts for five minutes after its last answer, since in a rollout one or another is away all the time.
      - alert: PlaitNodesWithoutAgent
        expr: |
          floor(quantile by (job) (0.5, min_over_time(plait_nodes[5m])))
            - count by (job) (count by (job, instance) (last_over_time(plait_ready[5m]))) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes have no agent that answers; plaitctl doctor names them."
      - alert: PlaitWarnings
        expr: plait_warnings > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has had warnings for half an hour; see plaitctl status."
      # A node that reaches none of several peers is itself the likely cause, so its word does not count against them.
      - alert: PlaitPeerUnreachable
        expr: |
          count by (job, peer) (
            plait_peer_unreachable unless on (job, instance) (
              plait_unreachable_peers > 1 and on (job, instance) rate(plait_peer_probes_total{result="answered"}[3m]) == 0
            )
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes cannot reach the pods of {{ $labels.peer }}; plaitctl doctor says why."
      - alert: PlaitNodeCutOff
        expr: plait_unreachable_peers > 1 and on (job, instance) rate(plait_peer_probes_total{result="answered"}[3m]) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} reaches no peer's pods; plaitctl doctor says why."
      # While encryption is turned on, each node has such peers until the last one has taken the setting.
      - alert: PlaitPeersUnencrypted
        expr: plait_unencrypted_peers > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} should encrypt, but exchanges plaintext with {{ $value }} subnets of peers; plaitctl doctor says why."
      - alert: PlaitProbesNotSent
        expr: rate(plait_peer_probes_total{result="not_sent"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot probe its peers; its agent may lack CAP_NET_RAW."
      - alert: PlaitConntrackNearlyFull
        expr: plait_conntrack_entries / (plait_conntrack_limit > 0) >= 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.table }} conntrack table on {{ $labels.instance }} is nearly full; plaitctl doctor says who holds it."
      - alert: PlaitConntrackFull
        expr: increase(plait_conntrack_full_packets_total[5m]) > 10
        labels: {severity: critical}
        annotations:
          summary: "New connections fail on {{ $labels.instance }}: its {{ $labels.table }} conntrack table is full."
      - alert: PlaitPolicyAudit
        expr: count by (job) (plait_policy_audit == 1)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes only audit some or all policies, and let through what those deny."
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
        expr: rate(plait_dropped_packets_total{reason=~"spoofed|unknown_peer|forged_source|forged_tunnel"}[10m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps dropping packets as {{ $labels.reason }}."
      # No policy and no setting asks for these drops.
      - alert: PlaitPacketsLost
        expr: rate(plait_dropped_packets_total{reason=~"no_route|misdirected|unknown_port|invalid"}[10m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps dropping packets as {{ $labels.reason }}; see plaitctl watch --since 10m."
