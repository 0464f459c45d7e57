package subnet

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

func checkError(t *testing.T, err, want error, text string) {
	t.Helper()
	if err == nil || want != nil && !errors.Is(err, want) || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want %v with %q", err, want, text)
	}
}

func (n *node) checkPathTo(peer *hermon.Port) {
	n.t.Helper()
	path, err := n.Path(n.t.Context(), storage, peer.Info().GID)
	if err != nil || path.Address.DLID != peer.Info().LID || !path.MTU.IsValid() {
		n.t.Fatalf("got %+v, %v; want LID %#x", path, err, peer.Info().LID)
	}
}

func TestBadAnswersAreOutwaited(t *testing.T) {
	// Each case starts from an answer that would pass, but for its wrong LID.
	for name, spoil := range map[string]func(*ib.MAD, *ib.PathRecord){
		"busy":            func(m *ib.MAD, _ *ib.PathRecord) { m.Status = ib.StatusBusy },
		"other TID":       func(m *ib.MAD, _ *ib.PathRecord) { m.TID += 1000 },
		"other method":    func(m *ib.MAD, _ *ib.PathRecord) { m.Method = ib.MethodDeleteResponse },
		"other attribute": func(m *ib.MAD, _ *ib.PathRecord) { m.Attribute = ib.AttributeMCMemberRecord },
		"other GID":       func(_ *ib.MAD, r *ib.PathRecord) { r.DGID[15]++ },
		"other P_Key":     func(_ *ib.MAD, r *ib.PathRecord) { r.PKey = bare },
		"multicast LID":   func(_ *ib.MAD, r *ib.PathRecord) { r.DLID = ib.FirstMulticastLID },
		"no MTU":          func(_ *ib.MAD, r *ib.PathRecord) { r.MTU = 0 },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := start(t, unguarded)
			n.port.setFault(on(ib.AttributePathRecord, func(_ *hermon.MADAddress, request ib.MAD) (bool, []ib.MAD) {
				n.port.fault = nil
				reply, record := answer(request, ib.StatusOK, nil), must(ib.ParsePathRecord(request.Data))
				record.DLID, record.MTU = 0x999, ib.MTU2048
				spoil(&reply, &record)
				reply.Data = record.Marshal()
				return false, []ib.MAD{reply}
			}))
			n.checkPathTo(n.fabric.Port(t, guidB))
		})
	}
}

func TestBadGroupRecordsAreOutwaited(t *testing.T) {
	n := start(t, unguarded)
	_, broadcast := n.broadcast(storage)
	n.port.setFault(on(ib.AttributeMCMemberRecord, func(_ *hermon.MADAddress, request ib.MAD) (pass bool, answers []ib.MAD) {
		for _, spoil := range []func(*ib.MCMemberRecord){
			func(r *ib.MCMemberRecord) { r.MLID = 5 },
			func(r *ib.MCMemberRecord) { r.MTU = 9 },
			func(r *ib.MCMemberRecord) { r.MGID[15]++ },
		} {
			record := must(ib.ParseMCMemberRecord(request.Data))
			record.MLID = ib.LastMulticastLID
			spoil(&record)
			answers = append(answers, answer(request, ib.StatusOK, record.Marshal()))
		}
		return true, answers
	}))
	if got, want := groupOf(n.join(broadcast, 1, RoleFull)).MLID, n.mlid(mgidOf(broadcast, 1)); got != want {
		t.Errorf("got MLID %#x, want %#x", got, want)
	}
}

func TestLostMADs(t *testing.T) {
	n, count := start(t, unguarded), 0
	n.port.setFault(on(ib.AttributeMCMemberRecord, func(*hermon.MADAddress, ib.MAD) (bool, []ib.MAD) {
		count++
		return count%2 == 0, nil
	}))
	m, broadcast := n.broadcast(storage)
	n.awaitHeld(m, ViaMAD)
	m.Leave()
	n.awaitState(broadcast.MGID, 0)
}

func TestLateAnswerCounts(t *testing.T) {
	n := start(t, unguarded)
	var first *ib.MAD
	n.port.setFault(on(ib.AttributePathRecord, func(_ *hermon.MADAddress, request ib.MAD) (bool, []ib.MAD) {
		if first == nil {
			first = &request
			return false, nil
		}
		return false, []ib.MAD{answer(*first, ib.StatusNoRecords, nil)}
	}))
	_, err := n.Path(t.Context(), storage, n.port.Info().GID)
	checkError(t, err, ErrNoPath, "full member")
}

func TestRedirect(t *testing.T) {
	n := start(t, unguarded)
	target := ib.ClassPortInfo{RedirectLID: 0x77, RedirectSL: 3, RedirectQPN: 0x42, RedirectQKey: 0x1234, RedirectPKey: ib.DefaultPKey}
	redirect := func(request ib.MAD) (bool, []ib.MAD) {
		return false, []ib.MAD{answer(request, ib.StatusRedirect, target.Marshal())}
	}
	n.port.setFault(on(ib.AttributePathRecord, func(to *hermon.MADAddress, request ib.MAD) (bool, []ib.MAD) {
		if to.DLID != 0x77 || to.SL != 3 || to.QPN != 0x42 || to.QKey != 0x1234 {
			return redirect(request)
		}
		*to = must(saAddress(n.port))
		return true, nil
	}))
	n.checkPathTo(n.fabric.Port(t, guidB))

	n.port.setFault(func(_ *hermon.MADAddress, request ib.MAD) (bool, []ib.MAD) { return redirect(request) })
	_, err := n.Groups(t.Context(), storage)
	checkError(t, err, nil, "redirected one request")
}

func TestSAAddress(t *testing.T) {
	port := newPort(t, fabrictest.Start(t, partitions), guidA)
	for index, pkeys := range map[uint16][]ib.PKey{2: {storage, 0x7fff, 0xffff}, 1: {0, 0x7fff}} {
		port.amend = func(info *hermon.PortInfo) { info.PKeys, info.NeedsGRH = pkeys, true }
		if to := must(saAddress(port)); to.PKeyIndex != index || !to.Global || to.DGID.String() != "fe80::200:0:0:2" {
			t.Errorf("with %v: %+v", pkeys, to)
		}
	}
	port.amend = func(info *hermon.PortInfo) { info.PKeys = []ib.PKey{storage} }
	_, err := saAddress(port)
	checkError(t, err, hermon.ErrNoPKey, "0xffff")
}

func TestNoSM(t *testing.T) {
	impatient := unguarded
	impatient.patience = 100 * time.Millisecond
	n := start(t, impatient)
	n.port.setFault(loseAll)
	_, err := n.JoinBroadcast(t.Context(), storage, nil)
	checkError(t, err, ErrNoAnswer, "sminfo")
}

func TestRequestsAreBounded(t *testing.T) {
	patient := unguarded
	patient.patience = time.Hour
	n := start(t, patient)
	n.port.setFault(loseAll)
	ctx, cancel := context.WithCancel(t.Context())
	var asking sync.WaitGroup
	var refused atomic.Bool
	for i := range maxInFlight + maxWaiting + 1 {
		asking.Go(func() {
			if _, err := n.Groups(ctx, ib.PKey(i+1)); errors.Is(err, ErrOverloaded) {
				refused.Store(true)
			}
		})
	}
	eventually(t, "a request is refused", refused.Load)
	asked := map[string]bool{}
	for _, request := range n.port.requests(ib.MethodGetTable, ib.AttributeMCMemberRecord) {
		asked[string(request.Data)] = true
	}
	cancel()
	asking.Wait()
	if len(asked) > maxInFlight {
		t.Errorf("%d requests were in flight", len(asked))
	}
}

func FuzzAnswers(f *testing.F) {
	key := pathKey{storage, ib.NewGID(ib.DefaultSubnetPrefix, guidB)}
	f.Add(ib.PathRecord{DGID: key.to, PKey: storage, DLID: 2, MTU: ib.MTU2048}.Marshal())
	f.Add(ib.MCMemberRecord{MGID: CanaryMGID, MLID: 0xc000, PKey: storage, MTU: ib.MTU2048}.Marshal())
	f.Add(ib.ClassPortInfo{RedirectLID: 2, RedirectPKey: storage}.Marshal())
	f.Fuzz(func(t *testing.T, record []byte) {
		if path, err := readPath(record, key, false); err == nil && (path.MTU.Bytes() > 4096 || path.Address.DLID.IsMulticast()) {
			t.Errorf("accepted %+v", path)
		}
		if group, err := readGroup(record); err == nil && (group.MTU.Bytes() > 4096 || !group.MLID.IsMulticast()) {
			t.Errorf("accepted %+v", group)
		}
		if to, err := redirectAddress(hermon.PortInfo{PKeys: []ib.PKey{storage}}, record); err == nil && to.DLID == 0 {
			t.Errorf("accepted %+v", to)
		}
	})
}
