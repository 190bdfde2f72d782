# The hosts of one Plait network. Each needs the same list, as /etc/plait/nodes.yaml.
# A host finds itself by its host name. Its address is where the other hosts reach it.
# Its subnets are for its containers, and may overlap no other network.
- name: east
  address: 192.0.2.11
  subnets: [10.244.1.0/24]
- name: west
  address: 192.0.2.12
  subnets: [10.244.2.0/24]
