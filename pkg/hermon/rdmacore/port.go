package rdmacore

// #include "shim.h"
import "C"

import (
	"encoding/binary"
	"errors"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A link is what the last query of a port left for the other calls to use.
type link struct {
	roce bool
	mbps int
	gid  gidEntry
}

func (d *device) link(port hermon.PortNumber) link {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.links[port]
}

// hasLIDs is false for a card with only RoCE ports, whose completions have other
// bits where the source LID would be.
func (d *device) hasLIDs() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, link := range d.links {
		if !link.roce {
			return true
		}
	}
	return false
}

func (d *device) QueryPort(port hermon.PortNumber) (hermon.PortInfo, error) {
	var attr C.struct_ibv_port_attr
	if err := result("ibv_query_port", C.shim_query_port(d.context, C.uint8_t(port), &attr)); err != nil {
		return hermon.PortInfo{}, err
	}
	roce := attr.link_layer == C.IBV_LINK_LAYER_ETHERNET
	info := hermon.PortInfo{
		// Verbs has a state below down, and a kind of active above active.
		State:    min(max(hermon.PortState(attr.state), hermon.PortDown), hermon.PortActive),
		RoCE:     roce,
		NeedsGRH: roce || attr.flags&C.IBV_QPF_GRH_REQUIRED != 0,
		LID:      ib.LID(attr.lid),
		SMLID:    ib.LID(attr.sm_lid),
		SMSL:     ib.SL(attr.sm_sl),
		MTU:      ib.MTU(attr.active_mtu),
		Mbps:     readMbps(d.portDir(port)),
	}
	gid, gidErr := d.queryGID(port, roce, int(attr.gid_tbl_len))
	pkeys, pkeyErr := d.queryPKeys(port, int(attr.pkey_tbl_len))
	if info.State == hermon.PortActive { // the tables of any other port may be unreadable
		if err := errors.Join(gidErr, pkeyErr); err != nil {
			return hermon.PortInfo{}, err
		}
		if gid.gid == (ib.GID{}) {
			info.State = hermon.PortInit // as good as unconfigured, until a GID event
		}
	}
	info.GID, info.GIDIndex, info.PKeys = gid.gid, gid.index, pkeys
	d.mu.Lock()
	defer d.mu.Unlock()
	d.links[port] = link{roce: roce, mbps: info.Mbps, gid: gid}
	return info, nil
}

func (d *device) QueryDrops(port hermon.PortNumber) map[hermon.DropReason]uint64 {
	drops := readDrops(d.portDir(port))
	var attr C.struct_ibv_port_attr
	if C.shim_query_port(d.context, C.uint8_t(port), &attr) == 0 {
		drops[hermon.DropPKey], drops[hermon.DropQKey] = uint64(attr.bad_pkey_cntr), uint64(attr.qkey_viol_cntr)
	}
	return drops
}

func (d *device) portDir(port hermon.PortNumber) string {
	return filepath.Join(C.GoString(&d.context.device.ibdev_path[0]), "ports", strconv.Itoa(int(port)))
}

func (d *device) queryGID(port hermon.PortNumber, roce bool, tableSize int) (gidEntry, error) {
	if !roce {
		var gid C.union_ibv_gid
		if status, errno := C.ibv_query_gid(d.context, C.uint8_t(port), 0, &gid); status != 0 {
			return gidEntry{}, failure("ibv_query_gid", errno)
		}
		return gidEntry{gid: ib.GID(gid)}, nil
	}
	var table []gidEntry
	for index := range min(tableSize, 256) { // an address handle has one byte for the index
		var entry C.struct_ibv_gid_entry
		err := result("ibv_query_gid_ex", C.ibv_query_gid_ex(d.context, C.uint32_t(port), C.uint32_t(index), &entry, 0))
		if errors.Is(err, unix.ENODATA) {
			continue
		}
		if err != nil {
			return gidEntry{}, err
		}
		table = append(table, gidEntry{
			gid:     ib.GID(entry.gid),
			index:   uint8(index),
			v2:      entry.gid_type == C.IBV_GID_TYPE_ROCE_V2,
			ifindex: int(entry.ndev_ifindex),
		})
	}
	return chooseGID(table), nil
}

func (d *device) queryPKeys(port hermon.PortNumber, tableSize int) ([]ib.PKey, error) {
	table := make([]ib.PKey, tableSize)
	for index := range table {
		var pkey C.__be16
		if status, errno := C.ibv_query_pkey(d.context, C.uint8_t(port), C.int(index), &pkey); status != 0 {
			return table, failure("ibv_query_pkey", errno)
		}
		table[index] = ib.PKey(binary.BigEndian.Uint16(bytesOf(&pkey)))
	}
	return table, nil
}
