package eoib

import (
	"time"

	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/ether"
)

// A follower puts a gateway's fragments and updates in order.
type follower struct {
	// current is false until a table is whole, and again after a gap.
	current bool
	tusn    uint32

	partial *fip.Message // the fragments so far, as one
	held    []fip.Message
	// lost counts the messages that a gap has made useless.
	lost uint64
}

// take returns the entries to apply, in order. If isWhole, they replace the table.
func (f *follower) take(m fip.Message) (entries []fip.Entry, isWhole bool) {
	if m.Kind == fip.Update {
		return f.update(m), false
	}
	p := f.partial
	switch {
	case f.current: // somebody else has asked
		return nil, false
	case m.First:
		p = &m
	case p == nil || p.TUSN != m.TUSN:
		f.partial = nil
		f.lost++
		return nil, false
	default:
		p.Entries = append(p.Entries, m.Entries...)
	}
	if f.partial = p; m.Last || len(p.Entries) > min(p.Total, maxEntries) {
		f.partial = nil
	}
	if !m.Last || len(p.Entries) != p.Total {
		if f.partial == nil {
			f.lost++
		}
		return nil, false
	}
	entries, held := p.Entries, f.held
	f.current, f.tusn, f.held = true, p.TUSN, nil
	for _, update := range held {
		if int32(update.TUSN-p.TUSN) > 0 {
			entries = append(entries, f.update(update)...)
		}
	}
	return entries, true
}

func (f *follower) update(m fip.Message) []fip.Entry {
	switch behind := f.tusn - m.TUSN; {
	case f.current && behind < maxHeldUpdates: // a heartbeat, or one that the table overtook
		return nil
	// A heartbeat names no MAC, so one with the next number shows that an update was lost.
	case f.current && m.TUSN == f.tusn+1 && m.Entries[0].MAC != ether.MAC{}:
		f.tusn++
		return m.Entries
	}
	if f.current = false; len(f.held) < maxHeldUpdates {
		f.held = append(f.held, m)
	} else {
		f.lost++
	}
	return nil
}

// A table holds a vHub's vNICs.
type table struct {
	vnics     map[ether.MAC]tableEntry
	lingering time.Time // until when some do
}

type tableEntry struct {
	fip.Entry
	// lingers marks one of an earlier gateway's, whose host may not have logged in again yet.
	lingers bool
}

// clear makes way for a whole table. Given a time, the entries linger until then.
func (t *table) clear(lingerUntil time.Time) {
	if t.vnics == nil {
		t.vnics = make(map[ether.MAC]tableEntry)
	}
	if !lingerUntil.IsZero() {
		t.lingering = lingerUntil
	}
	for mac, e := range t.vnics {
		if !lingerUntil.IsZero() {
			t.vnics[mac] = tableEntry{e.Entry, true}
		} else if !e.lingers {
			delete(t.vnics, mac)
		}
	}
}

// apply adds or removes an entry, and reports whether there was room.
func (t *table) apply(e fip.Entry) bool {
	switch _, known := t.vnics[e.MAC]; {
	case !e.Valid:
		delete(t.vnics, e.MAC)
	case !known && len(t.vnics) >= maxEntries:
		return false
	default:
		t.vnics[e.MAC] = tableEntry{Entry: e}
	}
	return true
}

// expire removes the entries that have lingered long enough, and reports whether it was time.
func (t *table) expire(now time.Time) bool {
	if t.lingering.IsZero() || now.Before(t.lingering) {
		return false
	}
	t.lingering = time.Time{}
	for mac, e := range t.vnics {
		if e.lingers {
			delete(t.vnics, mac)
		}
	}
	return true
}
