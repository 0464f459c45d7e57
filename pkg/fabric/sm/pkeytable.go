package sm

import (
	"slices"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// PKeyTableLen is the number of entries in a port's P_Key table.
const PKeyTableLen = 256

// PKeyTable returns the table to give a port that now holds current, which may be
// empty. A key keeps its index and leaves a hole when it goes. Keys move when
// index 0 changes hands, and a new one goes behind every index used so far.
func (m *Manager) PKeyTable(guid ib.GUID, current []ib.PKey) []ib.PKey {
	current = current[:min(len(current), PKeyTableLen)]
	past := make([]ib.PKey, PKeyTableLen)
	copy(past, m.pastPKeys[guid])
	table := make([]ib.PKey, PKeyTableLen)
	place := func(pkey ib.PKey, at int) { table[at], past[at] = pkey, pkey }

	pkeys, first := m.partitions.pkeysOf(guid)
	var homeless []ib.PKey
	for _, pkey := range pkeys {
		at := slices.IndexFunc(current, pkey.SamePartition)
		switch {
		case pkey.SamePartition(first):
			if at > 0 {
				past[at] = 0
			}
			place(pkey, 0)
		case at > 0:
			place(pkey, at)
		default:
			homeless = append(homeless, pkey)
		}
	}
	for _, pkey := range homeless {
		place(pkey, freeIndex(pkey, table, past))
	}
	if m.ports[guid] != nil {
		m.pastPKeys[guid] = past
	}
	return table
}

// freeIndex prefers the index that pkey once had, and reuses another key's only
// when the end of the table has been reached.
func freeIndex(pkey ib.PKey, table, past []ib.PKey) int {
	if at := slices.Index(past, pkey); at >= 0 {
		return at
	}
	end := len(past)
	for end > 0 && past[end-1] == 0 {
		end--
	}
	if end < len(table) {
		return end
	}
	return slices.Index(table, 0)
}
