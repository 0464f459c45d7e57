package ipoib

import (
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
)

// What a pod, a peer or a flood can make an instance hold. docs/reliability.md
// gives the same figures.
const (
	// For each lane.
	maxNeighbours = 1 << 16
	maxUnresolved = 1024
	maxPeers      = 1 << 14
	maxSendGroups = 4096

	// For each worker and direction. Further peers get datagrams.
	maxConnections = 512
	// Into one lane: from every worker of two agents in an upgrade, and of one that died.
	maxConnectionsPerPort = 3 * datapath.MaxWorkers

	// Bytes that wait for a neighbour, a path or a connection.
	maxHeldUnresolved = 512 << 10
	maxHeldConnection = 6 << 20
	maxHeldPerLane    = 16 << 20
	maxHeldPerWorker  = 32 << 20

	maxGroupsPerPod      = 256
	maxGroupsPerInstance = 4096
	maxDeparted          = 1 << 16
	maxLearnedPerPod     = 256

	// A pod's ARP and ND, each second and at once. The burst lets a job greet
	// every node of a large cluster.
	resolutionRate, resolutionBurst = 200, 4096
	// A pod's questions to the subnet manager: groups sent to, and groups joined.
	lookupRate, lookupBurst = 50, 2048

	connectionIdle = 30 * time.Second
	sendGroupIdle  = time.Minute
)
