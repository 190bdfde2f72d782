# Plait's settings. Each has a default, and the agent follows this file as it changes.
# The nodes are listed in /etc/plait/nodes.yaml. To judge both files, run:
#   plaitd check --config /etc/plait/settings.yaml --nodes-file /etc/plait/nodes.yaml

# The tunnel, which must be the same on all hosts: vxlan, geneve or gre.
#tunnel: vxlan

# Networks that containers reach under their own addresses, and not under the host's.
#masqueradeExempt: [10.0.0.0/8]

#logLevel: info
