version: "2"
run:
  tests: true
  build-tags: [artifacts, bench, kind, upgrade, vm]
linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable: [bodyclose, copyloopvar, depguard, errorlint, forbidigo, lll, misspell, nolintlint, unconvert, usestdlibvars]
  exclusions:
    presets: [std-error-handling]
  settings:
    forbidigo:
      analyze-types: true
      forbid:
        - pattern: \.(Genl|DevLink|Devlink|Fou|GTP|VDPA)
          pkg: ^github.com/vishvananda/netlink
          msg: its generic netlink header is read past its end, which is a data race; use github.com/mdlayher/genetlink
    lll:
      line-length: 130
      tab-width: 4
    # docs/architecture.md explains this shape.
    depguard:
      rules:
        only-the-agent-knows-features:
          files: ["**/pkg/**", "!**/pkg/agent/features.go"]
          deny:
            - pkg: github.com/plait-net/plait/pkg/internal/feature/
              desc: only the list in pkg/agent/features.go names a feature; they meet in the engine's Inputs
        the-engine-knows-no-feature:
          files: ["**/pkg/internal/engine/*.go", "**/pkg/internal/bridge/*.go", "**/pkg/internal/plan/*.go"]
          deny:
            - pkg: github.com/plait-net/plait/pkg/internal/feature
              desc: features import the engine, never the other way
            - pkg: github.com/plait-net/plait/pkg/internal/policy
              desc: that is the netpol feature's
            - pkg: github.com/plait-net/plait/pkg/internal/server
              desc: the server imports the engine, never the other way
        only-the-engine-commits:
          files: ["**/pkg/internal/feature/**", "**/pkg/agent/*.go", "**/pkg/internal/server/*.go"]
          deny:
            - pkg: github.com/plait-net/plait/ovs/ovsdb
              desc: ask the engine for ports and labels
            - pkg: github.com/plait-net/plait/pkg/internal/vswitchd
              desc: package bridge does all work in OVS
        the-agent-is-wiring:
          files: ["**/pkg/agent/*.go"]
          deny:
            - pkg: github.com/plait-net/plait/flows
              desc: flows belong in a feature
            - pkg: github.com/plait-net/plait/ovs
              desc: the switch belongs to the engine and to package bridge
            - pkg: github.com/plait-net/plait/pkg/internal/policy
              desc: that is the netpol feature's
        the-agent-stays-small:
          files: ["**/pkg/internal/**", "**/pkg/agent/*.go", "!**/pkg/internal/capture/*.go", "!$test"]
          deny:
            - pkg: github.com/gopacket/gopacket
              desc: its tables add 7 MB to the agent
        flows-does-no-io:
          files: ["**/flows/*.go", "!$test"]
          list-mode: strict
          allow: [cmp, encoding/binary, hash/fnv, iter, math/bits, net/netip, slices, sort, github.com/plait-net/plait/ovs/openflow]
        ovs-knows-no-plait:
          files: ["**/ovs/**"]
          deny:
            - pkg: github.com/plait-net/plait/flows
              desc: imports point one way
            - pkg: github.com/plait-net/plait/pkg
              desc: imports point one way
formatters:
  enable: [gofmt]
issues:
  max-same-issues: 0
  max-issues-per-linter: 0
