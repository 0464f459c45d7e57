package ipoib

// A dropReason says why a packet went no further.
type dropReason uint8

const (
	dropNoBuffer dropReason = iota
	dropMalformedFromPod
	dropNotIP
	dropRateLimit
	dropTableFull
	dropNoNeighbour
	dropNoPath
	dropNoGroup
	dropHoldFull
	dropTooBig
	dropSendStalled
	dropSendFailed

	dropReceiveFailed
	dropMalformedFromFabric
	dropUnknownType
	dropOwnMulticast
	dropNotOurs
	dropFloodShed
	dropWorkerBehind
	dropUplinkRefused
	dropPaused
	dropStrayHandshake

	dropReasons
)

var dropNames = [dropReasons]string{
	dropNoBuffer:         "no_buffer",
	dropMalformedFromPod: "malformed_from_pod",
	dropNotIP:            "not_ip",
	dropRateLimit:        "pod_rate_limit",
	dropTableFull:        "table_full",
	dropNoNeighbour:      "no_neighbour",
	dropNoPath:           "no_path",
	dropNoGroup:          "no_group",
	dropHoldFull:         "hold_queue_full",
	dropTooBig:           "too_big",
	dropSendStalled:      "send_queue_stalled",
	dropSendFailed:       "send_failed",

	dropReceiveFailed:       "receive_failed",
	dropMalformedFromFabric: "malformed_from_fabric",
	dropUnknownType:         "unknown_ethertype",
	dropOwnMulticast:        "own_multicast",
	dropNotOurs:             "no_such_pod",
	dropFloodShed:           "flood_shed",
	dropWorkerBehind:        "worker_behind",
	dropUplinkRefused:       "uplink_refused",
	dropPaused:              "paused",
	dropStrayHandshake:      "stray_handshake",
}

func (l *lane) drop(reason dropReason) { l.drops[reason]++ }
