# No image is published: build the Dockerfile, push it, and name it here.
image: ib-cni:latest
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Where the nodes' container runtime looks for plugins and configs.
cni:
  binDir: /opt/cni/bin
  confDir: /etc/cni/net.d

primary:
  # Be the cluster's primary network, and not only a source of second ones.
  enabled: false
  # Any key of an ib-cni config but "ranges".
  network:
    pkey: "0x8020"
    ipMasq: true
  # The plugins that follow. They must be on the nodes.
  chain:
    - type: portmap
      capabilities: {portMappings: true}

# Which namespaces may use which partition, such as {"0x8010": [storage], "0x8030": ["*"]}.
# Empty allows everything; otherwise what is not listed is refused.
allow: {}

# More flags of ib-agent run, such as --log-format=json.
extraArgs: []

softwareFabric:
  # Run without cards. Every node must see one and the same directory at dir.
  enabled: false
  dir: /run/ib-fabric
  partitions: |
    storage=0x8010,ipoib: ALL=full;
    primary=0x8020,ipoib: ALL=full;
    tenant=0x8030,ipoib: ALL=full;

# There are no limits: a throttled or killed agent would stall every pod of its node.
resources:
  requests: {cpu: 250m, memory: 256Mi}
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
# The new agent starts beside the old one and takes over without a gap.
rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
