package eoib

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

const handleSweep = 30 * time.Second

// handles keeps one address handle for each port and group, however many vNICs are
// there. Everything here needs the station's lock.
type handles struct {
	byRoute map[hermon.Route]*handle
	swept   time.Time
}

type handle struct {
	*hermon.AH
	used bool // since the last sweep
}

// target has no AH if none can be had.
func (s *station) target(to endpoint, sl ib.SL, qkey ib.QKey) datapath.Target {
	if !to.isUsable() {
		return datapath.Target{}
	}
	return datapath.Target{AH: s.handleFor(hermon.Address{DLID: to.lid, SL: sl}), QPN: to.qpn, QKey: qkey}
}

func (s *station) handleFor(address hermon.Address) *hermon.AH {
	route := s.engine.Port.Route(address)
	h := s.handles.byRoute[route]
	if h == nil {
		if len(s.handles.byRoute) >= maxHandles {
			return nil
		}
		ah, err := s.engine.PD.CreateAH(route)
		if err != nil {
			s.log.WithError(err).Debug("Cannot address an EoIB peer")
			return nil
		}
		h = &handle{AH: ah}
		s.handles.byRoute[route] = h
	}
	h.used = true
	return h.AH
}

func (h *handles) isSweepDue(now time.Time) bool { return now.Sub(h.swept) >= handleSweep }

// sweepHandles follows a new view, which has marked all that the lanes can still pick.
func (s *station) sweepHandles(now time.Time) {
	var idle []*hermon.AH
	for route, h := range s.handles.byRoute {
		if !h.used {
			idle = append(idle, h.AH)
			delete(s.handles.byRoute, route)
		}
		h.used = false
	}
	if s.handles.swept = now; len(idle) == 0 {
		return
	}
	var sending atomic.Int32
	sending.Store(int32(len(s.queuePairs)))
	for qp, w := range s.queuePairs {
		w.Do(func() {
			qp.AfterSends(func() {
				if sending.Add(-1) > 0 {
					return
				}
				for _, ah := range idle {
					_ = ah.Close() // fails only on a dead card
				}
			})
		})
	}
}

func (s *station) closeHandles() error {
	var faults []error
	for _, h := range s.handles.byRoute {
		faults = append(faults, h.Close())
	}
	return errors.Join(faults...)
}
