package offload

import "errors"

const (
	maxIPv4HeaderLen = 60
	fragmentUnit     = 8

	optionEnd    = 0
	optionNop    = 1
	optionCopied = 0x80
)

var (
	errMayNotFragment = errors.New("only IPv4 packets without DF may be fragmented")
	errTinyMTU        = errors.New("the MTU leaves no room for a fragment")
)

// MayFragment reports whether packet is IPv4 without DF.
func MayFragment(packet []byte) bool {
	return ipHeaderLen(packet) != 0 && isIPv4(packet) && be.Uint16(packet[ipv4Fragment:])&dontFragment == 0
}

// A Fragmenter cuts an IPv4 packet, which may itself be a fragment, into fragments.
// The zero value is ready, and may be used again and again.
type Fragmenter struct {
	storage  [maxIPv4HeaderLen]byte
	template []byte // the packet's header, in storage
	payload  []byte
	sent     int // of payload
	room     int // for payload in a fragment
}

// Fragment starts to cut packet into fragments of at most mtu bytes. Its transport
// checksum must be complete.
func (f *Fragmenter) Fragment(packet []byte, mtu int) error {
	f.payload, f.sent = nil, 0
	if !MayFragment(packet) {
		return errMayNotFragment
	}
	headerLen, stated := ipHeaderLen(packet), statedLen(packet)
	offset := int(be.Uint16(packet[ipv4Fragment:])&fragmentOffset) * fragmentUnit
	if stated <= headerLen || stated > len(packet) || offset+stated > maxIPLen {
		return errLength
	}
	if mtu < headerLen+fragmentUnit {
		return errTinyMTU
	}
	f.template = f.storage[:copy(f.storage[:], packet[:headerLen])]
	f.payload, f.room = packet[headerLen:stated], mtu-headerLen
	return nil
}

// Next writes the next fragment's header to header, which must have room for it
// (MaxHeaderLen is enough), and returns the part of the packet that follows it.
func (f *Fragmenter) Next(header []byte) (headerLen int, payload []byte, ok bool) {
	payload = f.payload[f.sent:]
	if len(payload) == 0 || len(header) < len(f.template) {
		return 0, nil, false
	}
	headerLen = copy(header, f.template)
	field := be.Uint16(header[ipv4Fragment:]) + uint16(f.sent/fragmentUnit)
	if len(payload) > f.room {
		payload = payload[:f.room&^(fragmentUnit-1)]
		field |= moreFragments
	}
	be.PutUint16(header[ipv4Fragment:], field)
	sealIP(header, headerLen+len(payload))
	if f.sent == 0 {
		blankUncopiedOptions(f.template[ipv4Len:])
	}
	f.sent += len(payload)
	return headerLen, payload, true
}

// blankUncopiedOptions overwrites the options that belong in the first fragment only
// (RFC 791). Like Linux, it leaves the header its length.
func blankUncopiedOptions(options []byte) {
	for len(options) >= 2 && options[0] != optionEnd {
		if options[0] == optionNop {
			options = options[1:]
			continue
		}
		n := int(options[1])
		if n < 2 || n > len(options) {
			return
		}
		if options[0]&optionCopied == 0 {
			for i := range n {
				options[i] = optionNop
			}
		}
		options = options[n:]
	}
}
