# promtool's tests of the alert rules. A value such as 1x9 stands for ten samples, a minute apart.
rule_files: [../monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: one agent of three is dead, and its target is down
    interval: 1m
    input_series:
      - {series: 'up{job="plait", instance="west"}', values: 1x60}
      - {series: 'plait_ready{job="plait", instance="west"}', values: 1x60}
      - {series: 'plait_nodes{job="plait", instance="west"}', values: 3x60}
      - {series: 'up{job="plait", instance="north"}', values: 1x60}
      - {series: 'plait_ready{job="plait", instance="north"}', values: 1x60}
      - {series: 'plait_nodes{job="plait", instance="north"}', values: 3x60}
      - {series: 'up{job="plait", instance="east"}', values: 1x9 0x50}
      - {series: 'plait_ready{job="plait", instance="east"}', values: 1x9 stale}
      - {series: 'plait_nodes{job="plait", instance="east"}', values: 3x9 stale}
      - {series: 'up{job="plait", instance="no-agent"}', values: 0x60}
    alert_rule_test:
      - {alertname: PlaitAgentDown, eval_time: 14m, exp_alerts: []}
      - alertname: PlaitAgentDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: plait, instance: east}
            exp_annotations:
              summary: "The agent on east does not answer."
      - alertname: PlaitNodesWithoutAgent
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: plait}
            exp_annotations:
              summary: "1 nodes have no agent that answers; plaitctl doctor names them."
      - {alertname: PlaitAgentsMissing, eval_time: 60m, exp_alerts: []}

  - name: one agent of three is dead, and its target has vanished
    interval: 1m
    input_series:
      - {series: 'up{job="plait", instance="west"}', values: 1x60}
      - {series: 'plait_ready{job="plait", instance="west"}', values: 1x60}
      - {series: 'plait_nodes{job="plait", instance="west"}', values: 3x60}
      - {series: 'up{job="plait", instance="north"}', values: 1x60}
      - {series: 'plait_ready{job="plait", instance="north"}', values: 1x60}
      - {series: 'plait_nodes{job="plait", instance="north"}', values: 3x60}
      - {series: 'up{job="plait", instance="east"}', values: 1x9 stale}
      - {series: 'plait_ready{job="plait", instance="east"}', values: 1x9 stale}
      - {series: 'plait_nodes{job="plait", instance="east"}', values: 3x9 stale}
    alert_rule_test:
      - {alertname: PlaitNodesWithoutAgent, eval_time: 23m, exp_alerts: []}
      - alertname: PlaitNodesWithoutAgent
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: plait}
            exp_annotations:
              summary: "1 nodes have no agent that answers; plaitctl doctor names them."
      - alertname: PlaitNodesWithoutAgent
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: critical, job: plait}
            exp_annotations:
              summary: "1 nodes have no agent that answers; plaitctl doctor names them."

  - name: a node is shut down and then leaves, which one agent does not hear of
    interval: 1m
    input_series:
      - {series: 'up{job="plait", instance="west"}', values: 1x60}
      - {series: 'plait_ready{job="plait", instance="west"}', values: 1x60}
      - {series: 'plait_nodes{job="plait", instance="west"}', values: 4x12 3x47}
      - {series: 'up{job="plait", instance="north"}', values: 1x60}
      - {series: 'plait_ready{job="plait", instance="north"}', values: 1x60}
      - {series: 'plait_nodes{job="plait", instance="north"}', values: 4x12 3x47}
      - {series: 'up{job="plait", instance="south"}', values: 1x60}
      - {series: 'plait_ready{job="plait", instance="south"}', values: 1x60}
      - {series: 'plait_nodes{job="plait", instance="south"}', values: 4x60}
      - {series: 'up{job="plait", instance="east"}', values: 1x9 0x2 stale}
      - {series: 'plait_ready{job="plait", instance="east"}', values: 1x9 stale}
      - {series: 'plait_nodes{job="plait", instance="east"}', values: 4x9 stale}
    alert_rule_test:
      - {alertname: PlaitAgentDown, eval_time: 16m, exp_alerts: []}
      - {alertname: PlaitNodesWithoutAgent, eval_time: 25m, exp_alerts: []}
      - {alertname: PlaitNodesWithoutAgent, eval_time: 60m, exp_alerts: []}

  - name: a node joins, and its agent takes twelve minutes to start
    interval: 1m
    input_series:
      - {series: 'up{job="plait", instance="west"}', values: 1x60}
      - {series: 'plait_ready{job="plait", instance="west"}', values: 1x60}
      - {series: 'plait_nodes{job="plait", instance="west"}', values: 1x9 2x50}
      - {series: 'plait_ready{job="plait", instance="east"}', values: _x22 1x38}
      - {series: 'plait_nodes{job="plait", instance="east"}', values: _x22 2x38}
    alert_rule_test:
      - {alertname: PlaitNodesWithoutAgent, eval_time: 21m, exp_alerts: []}
      - {alertname: PlaitNodesWithoutAgent, eval_time: 30m, exp_alerts: []}

  - name: a rollout keeps one agent or another away for a quarter of an hour
    interval: 1m
    input_series:
      - {series: 'plait_ready{job="plait", instance="a"}', values: 1x5 stale _ _ 1x40}
      - {series: 'plait_nodes{job="plait", instance="a"}', values: 5x5 stale _ _ 5x40}
      - {series: 'plait_ready{job="plait", instance="b"}', values: 1x8 stale _ _ 1x40}
      - {series: 'plait_nodes{job="plait", instance="b"}', values: 5x8 stale _ _ 5x40}
      - {series: 'plait_ready{job="plait", instance="c"}', values: 1x11 stale _ _ 1x40}
      - {series: 'plait_nodes{job="plait", instance="c"}', values: 5x11 stale _ _ 5x40}
      - {series: 'plait_ready{job="plait", instance="d"}', values: 1x14 stale _ _ 1x40}
      - {series: 'plait_nodes{job="plait", instance="d"}', values: 5x14 stale _ _ 5x40}
      - {series: 'plait_ready{job="plait", instance="e"}', values: 1x17 stale _ _ 1x40}
      - {series: 'plait_nodes{job="plait", instance="e"}', values: 5x17 stale _ _ 5x40}
    alert_rule_test:
      - {alertname: PlaitNodesWithoutAgent, eval_time: 19m, exp_alerts: []}

  - name: no agent is scraped
    interval: 1m
    input_series:
      - {series: 'plait_ready{job="plait", instance="east"}', values: 1x9 stale}
    alert_rule_test:
      - {alertname: PlaitAgentsMissing, eval_time: 19m, exp_alerts: []}
      - alertname: PlaitAgentsMissing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "No Plait agent is being scraped."

  - name: an agent is unready, or short of addresses
    interval: 1m
    input_series:
      - {series: 'plait_ready{job="plait", instance="east"}', values: 1x19 0x40}
      - {series: 'plait_ready{job="plait", instance="west"}', values: 1x60}
      - {series: 'plait_free_addresses{job="plait", instance="east"}', values: 4x60}
      - {series: 'plait_free_addresses{job="plait", instance="west"}', values: 5x60}
    alert_rule_test:
      - {alertname: PlaitNotReady, eval_time: 24m, exp_alerts: []}
      - alertname: PlaitNotReady
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: plait, instance: east}
            exp_annotations:
              summary: "east cannot serve new pods; its /readyz gives the reason."
      - alertname: PlaitAddressesRunningOut
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: plait, instance: east}
            exp_annotations:
              summary: "east has 4 free pod addresses."
      - {alertname: PlaitAddressesRunningOut, eval_time: 25m, exp_alerts: []}

  - name: the tunnel of one node of three is blocked for twenty minutes
    interval: 1m
    input_series:
      - {series: 'plait_unreachable_peers{job="plait", instance="east"}', values: 0x9 2x19 0x10}
      - {series: 'plait_peer_probes_total{job="plait", instance="east", result="answered"}', values: 0+20x10 200x18 220+20x10}
      - {series: 'plait_peer_unreachable{job="plait", instance="east", peer="west"}', values: _x10 1x19 stale}
      - {series: 'plait_peer_unreachable{job="plait", instance="east", peer="north"}', values: _x10 1x19 stale}
      - {series: 'plait_unreachable_peers{job="plait", instance="west"}', values: 0x9 1x19 0x10}
      - {series: 'plait_peer_probes_total{job="plait", instance="west", result="answered"}', values: 0+10x40}
      - {series: 'plait_peer_unreachable{job="plait", instance="west", peer="east"}', values: _x10 1x19 stale}
      - {series: 'plait_unreachable_peers{job="plait", instance="north"}', values: 0x9 1x19 0x10}
      - {series: 'plait_peer_probes_total{job="plait", instance="north", result="answered"}', values: 0+10x40}
      - {series: 'plait_peer_unreachable{job="plait", instance="north", peer="east"}', values: _x10 1x19 stale}
    alert_rule_test:
      - {alertname: PlaitPeerUnreachable, eval_time: 14m, exp_alerts: []}
      - alertname: PlaitPeerUnreachable
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: plait, peer: east}
            exp_annotations:
              summary: "2 nodes cannot reach the pods of east; plaitctl doctor says why."
      - {alertname: PlaitNodeCutOff, eval_time: 12m, exp_alerts: []}
      - alertname: PlaitNodeCutOff
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical, job: plait, instance: east}
            exp_annotations:
              summary: "east reaches no peer's pods; plaitctl doctor says why."
      - {alertname: PlaitPeerUnreachable, eval_time: 31m, exp_alerts: []}
      - {alertname: PlaitNodeCutOff, eval_time: 31m, exp_alerts: []}

  - name: the only peer is unreachable
    interval: 1m
    input_series:
      - {series: 'plait_unreachable_peers{job="plait", instance="east"}', values: 0x9 1x19}
      - {series: 'plait_peer_probes_total{job="plait", instance="east", result="answered"}', values: 0+20x10 200x19}
      - {series: 'plait_peer_unreachable{job="plait", instance="east", peer="west"}', values: _x10 1x19 stale}
    alert_rule_test:
      - alertname: PlaitPeerUnreachable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: plait, peer: west}
            exp_annotations:
              summary: "1 nodes cannot reach the pods of west; plaitctl doctor says why."
      - {alertname: PlaitNodeCutOff, eval_time: 20m, exp_alerts: []}

  - name: two peers of many are unreachable
    interval: 1m
    input_series:
      - {series: 'plait_unreachable_peers{job="plait", instance="east"}', values: 0x9 2x19}
      - {series: 'plait_peer_probes_total{job="plait", instance="east", result="answered"}', values: 0+20x30}
      - {series: 'plait_peer_unreachable{job="plait", instance="east", peer="west"}', values: _x10 1x19 stale}
      - {series: 'plait_peer_unreachable{job="plait", instance="east", peer="north"}', values: _x10 1x19 stale}
    alert_rule_test:
      - alertname: PlaitPeerUnreachable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: plait, peer: west}
            exp_annotations:
              summary: "1 nodes cannot reach the pods of west; plaitctl doctor says why."
          - exp_labels: {severity: critical, job: plait, peer: north}
            exp_annotations:
              summary: "1 nodes cannot reach the pods of north; plaitctl doctor says why."
      - {alertname: PlaitNodeCutOff, eval_time: 20m, exp_alerts: []}

  - name: probes cannot be sent
    interval: 1m
    input_series:
      - {series: 'plait_peer_probes_total{job="plait", instance="east", result="not_sent"}', values: 0+20x30}
      - {series: 'plait_peer_probes_total{job="plait", instance="west", result="not_sent"}', values: 0 1x29}
    alert_rule_test:
      - {alertname: PlaitProbesNotSent, eval_time: 10m, exp_alerts: []}
      - alertname: PlaitProbesNotSent
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: plait, instance: east, result: not_sent}
            exp_annotations:
              summary: "east cannot probe its peers; its agent may lack CAP_NET_RAW."

  - name: conntrack fills up on one node, and has no limit on another
    interval: 1m
    input_series:
      - {series: 'plait_conntrack_entries{job="plait", instance="east", table="kernel"}', values: 899x9 900x9 1000x9}
      - {series: 'plait_conntrack_limit{job="plait", instance="east", table="kernel"}', values: 1000x30}
      - {series: 'plait_conntrack_full_packets_total{job="plait", instance="east", table="kernel"}', values: 0x4 1x14 100+100x9}
      - {series: 'plait_conntrack_entries{job="plait", instance="west", table="kernel"}', values: 5000x30}
      - {series: 'plait_conntrack_limit{job="plait", instance="west", table="kernel"}', values: 0x30}
    alert_rule_test:
      - {alertname: PlaitConntrackNearlyFull, eval_time: 14m, exp_alerts: []}
      - alertname: PlaitConntrackNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: plait, instance: east, table: kernel}
            exp_annotations:
              summary: "The kernel conntrack table on east is nearly full; plaitctl doctor says who holds it."
      - {alertname: PlaitConntrackFull, eval_time: 6m, exp_alerts: []}
      - alertname: PlaitConntrackFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: plait, instance: east, table: kernel}
            exp_annotations:
              summary: "New connections fail on east: its kernel conntrack table is full."

  - name: policies are only audited
    interval: 1m
    input_series:
      - {series: 'plait_policy_audit{job="plait", instance="east"}', values: 1x70}
      - {series: 'plait_policy_audit{job="plait", instance="west"}', values: 1x70}
      - {series: 'plait_policy_audit{job="plait", instance="north"}', values: 0x70}
    alert_rule_test:
      - {alertname: PlaitPolicyAudit, eval_time: 59m, exp_alerts: []}
      - alertname: PlaitPolicyAudit
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, job: plait}
            exp_annotations:
              summary: "2 nodes only audit some or all policies, and let through what those deny."

  - name: packets are dropped for a fault, by a policy, and now and then
    interval: 1m
    input_series:
      - {series: 'plait_dropped_packets_total{job="plait", instance="east", reason="no_route"}', values: 0x9 0+600x40}
      - {series: 'plait_dropped_packets_total{job="plait", instance="east", reason="forged_source"}', values: 0x9 0+600x40}
      - {series: 'plait_dropped_packets_total{job="plait", instance="east", reason="ingress_policy"}', values: 0+6000x50}
      - {series: 'plait_dropped_packets_total{job="plait", instance="east", reason="invalid"}', values: 0+30x50}
      - {series: 'plait_dropped_packets_total{job="plait", instance="east", reason="spoofed"}', values: 0+30x50}
    alert_rule_test:
      - {alertname: PlaitPacketsLost, eval_time: 20m, exp_alerts: []}
      - alertname: PlaitPacketsLost
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: plait, instance: east, reason: no_route}
            exp_annotations:
              summary: "east keeps dropping packets as no_route; see plaitctl watch --since 10m."
      - {alertname: PlaitForgedPackets, eval_time: 20m, exp_alerts: []}
      - alertname: PlaitForgedPackets
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: plait, instance: east, reason: forged_source}
            exp_annotations:
              summary: "east keeps dropping packets as forged_source."

  - name: warnings, refused nodes and settings last
    interval: 1m
    input_series:
      - {series: 'plait_warnings{job="plait", instance="east"}', values: 0x9 1x40}
      - {series: 'plait_refused_nodes{job="plait", instance="east"}', values: 0x9 2x40}
      - {series: 'plait_settings_refused{job="plait", instance="east"}', values: 0x50}
      - {series: 'plait_settings_pending{job="plait", instance="east"}', values: 0x9 1x40}
    alert_rule_test:
      - {alertname: PlaitWarnings, eval_time: 39m, exp_alerts: []}
      - alertname: PlaitWarnings
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: plait, instance: east}
            exp_annotations:
              summary: "east has had warnings for half an hour; see plaitctl status."
      - {alertname: PlaitNodesRefused, eval_time: 19m, exp_alerts: []}
      - alertname: PlaitNodesRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "2 nodes are left out of the overlay; see the NodeRefused Events."
      - {alertname: PlaitSettingsNotInForce, eval_time: 39m, exp_alerts: []}
      - alertname: PlaitSettingsNotInForce
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: plait, instance: east}
            exp_annotations:
              summary: "east does not run the settings in its file; see its Events."

  - name: another program undoes the agent's work, and repair is paused
    interval: 1m
    input_series:
      - {series: 'plait_repairs_total{job="plait", instance="east", subject="routes"}', values: 0x9 0+1x70}
      - {series: 'plait_repair_fights{job="plait", instance="east"}', values: 0x9 1 0 1 0 1 0 1 0x60}
      - {series: 'plait_repair_paused{job="plait", instance="east"}', values: 0x9 1x70}
    alert_rule_test:
      - {alertname: PlaitRepairsFrequent, eval_time: 15m, exp_alerts: []}
      - alertname: PlaitRepairsFrequent
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: plait, instance: east, subject: routes}
            exp_annotations:
              summary: "Something keeps changing the routes on east."
      - alertname: PlaitRepairFight
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: plait, instance: east}
            exp_annotations:
              summary: "Another program on east keeps undoing Plait's work."
      - {alertname: PlaitRepairFight, eval_time: 30m, exp_alerts: []}
      - {alertname: PlaitRepairPaused, eval_time: 69m, exp_alerts: []}
      - alertname: PlaitRepairPaused
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: plait, instance: east}
            exp_annotations:
              summary: "Repair has been paused on east for an hour."

  - name: pods fail to start
    interval: 1m
    input_series:
      - {series: 'plait_cni_seconds_count{job="plait", instance="east", verb="add", result="error"}', values: 0x9 0+2x30}
      - {series: 'plait_cni_seconds_count{job="plait", instance="east", verb="add", result="ok"}', values: 0+9x40}
    alert_rule_test:
      - {alertname: PlaitPodSetupFailing, eval_time: 15m, exp_alerts: []}
      - alertname: PlaitPodSetupFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: plait, instance: east, verb: add, result: error}
            exp_annotations:
              summary: "Pods fail to get a network on east."

  - name: encryption is turned on, and one node keeps a plain peer for half an hour
    interval: 1m
    input_series:
      - {series: 'plait_unencrypted_peers{job="plait", instance="east"}', values: 0x4 4x9 2x19 0x20}
      - {series: 'plait_unencrypted_peers{job="plait", instance="west"}', values: 0x4 4x9 0x40}
    alert_rule_test:
      - {alertname: PlaitPeersUnencrypted, eval_time: 19m, exp_alerts: []}
      - alertname: PlaitPeersUnencrypted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: plait, instance: east}
            exp_annotations:
              summary: "east should encrypt, but exchanges plaintext with 2 subnets of peers; plaitctl doctor says why."
      - {alertname: PlaitPeersUnencrypted, eval_time: 35m, exp_alerts: []}
