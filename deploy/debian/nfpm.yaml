# The Debian package. deploy/release/build.sh runs nfpm in a directory that has these sources.
name: plait
arch: ${ARCH}
version: ${DEBIAN_VERSION}
version_schema: none
section: net
priority: optional
maintainer: The Plait project
homepage: https://github.com/plait-net/plait
description: |
  pod network on Open vSwitch, for hosts without Kubernetes
  Plait joins the containers of several hosts in one network. This package has
  its agent, its CNI plugin and plaitctl. The agent starts once
  /etc/plait/nodes.yaml lists the hosts.
  .
  The nodes of a Kubernetes cluster use the Helm chart in place of this package.
depends:
  - openvswitch-switch (>= 2.17)
contents:
  - {src: plaitd, dst: /usr/bin/plaitd}
  - {src: plaitctl, dst: /usr/bin/plaitctl}
  # The agent finds the plugin beside itself, and copies it to where the runtime looks.
  - {src: plait-cni, dst: /usr/bin/plait-cni}
  - {src: plait.service, dst: /usr/lib/systemd/system/plait.service}
  - {src: settings.yaml, dst: /etc/plait/settings.yaml, type: config}
  - {src: default, dst: /etc/default/plait, type: config}
  - {src: nodes.example.yaml, dst: /usr/share/doc/plait/examples/nodes.yaml}
  - {src: LICENSE, dst: /usr/share/doc/plait/copyright}
scripts:
  postinstall: postinst
  preremove: prerm
  postremove: postrm
