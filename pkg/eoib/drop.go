package eoib

// A dropReason says why a frame or a control message went no further.
type dropReason uint8

const (
	notDropped dropReason = iota

	dropNoBuffer
	dropMalformedFromUplink
	dropTagged
	dropTooBig
	dropNoHub
	dropUnknownSource
	dropNoVNIC
	dropStandby
	dropLooped
	dropLinkLocal
	dropSendStalled
	dropSendFailed

	dropReceiveFailed
	dropMalformedFromFabric
	dropSegmented
	dropOwnMulticast
	dropNotForEthernet
	dropUplinkRefused

	dropControlBehind
	dropControlStray
	dropTableFull
	dropNoPath
	dropFloodShed
	dropControlOutOfOrder

	dropReasons
)

var dropNames = [dropReasons]string{
	dropNoBuffer:            "no_buffer",
	dropMalformedFromUplink: "malformed_from_uplink",
	dropTagged:              "vlan_tagged",
	dropTooBig:              "too_big",
	dropNoHub:               "no_vhub",
	dropUnknownSource:       "unknown_source",
	dropNoVNIC:              "no_such_vnic",
	dropStandby:             "standby",
	dropLooped:              "looped",
	dropLinkLocal:           "link_local",
	dropSendStalled:         "send_queue_stalled",
	dropSendFailed:          "send_failed",

	dropReceiveFailed:       "receive_failed",
	dropMalformedFromFabric: "malformed_from_fabric",
	dropSegmented:           "segmented",
	dropOwnMulticast:        "own_multicast",
	dropNotForEthernet:      "not_for_ethernet",
	dropUplinkRefused:       "uplink_refused",

	dropControlBehind:     "control_behind",
	dropControlStray:      "control_stray",
	dropTableFull:         "table_full",
	dropNoPath:            "no_path",
	dropFloodShed:         "flood_shed",
	dropControlOutOfOrder: "control_out_of_order",
}

func (s *station) drop(reason dropReason) { s.drops[reason].Add(1) }
