package ipoib

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket/pcapgo"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/datapath"
)

func TestHandoverLosesAndRepeatsNothing(t *testing.T) {
	fabric, old, peer := startPair(t, nodeOptions{}, nodeOptions{})
	group := netip.MustParseAddr("239.1.2.3")
	old.report(old.mac, group, recordToExclude)
	peer.reaches(old, group)
	old.connectTo(peer)
	peer.connectTo(old)

	var count uint32
	exchange := func(rounds int) {
		for range rounds {
			count++
			token := binary.BigEndian.AppendUint32(nil, count)
			for _, way := range []struct {
				from, to *node
				addr     netip.Addr
			}{{old, peer, peer.ipv4}, {peer, old, old.ipv4}, {peer, old, group}} {
				way.from.send(udpPacket(t, way.from.ipv4, way.addr, 8, token))
				way.to.expect("the next datagram", func(frame []byte) bool {
					payloads := transportPayloads(t, frame, unix.IPPROTO_UDP)
					if len(payloads) == 0 || len(payloads[0]) != len(token) {
						return false
					}
					if _, to := ipAddresses(frame[payloadAt:]); to != way.addr || len(payloads) > 1 || !bytes.Equal(payloads[0], token) {
						t.Fatalf("got %x for %s, want %x for %s", payloads, to, token, way.addr)
					}
					return true
				})
			}
		}
	}
	successor := startNode(t, fabric, 1, nodeOptions{predecessor: old})
	successor.Prepare(t.Context())
	exchange(20)
	old.Pause()
	old.engine.Subnet.Abandon()
	must(t, successor.Resume())
	exchange(50)
	eventually(t, "the peer knows the new link address", func() bool { return peer.Status().Neighbours[0].Address == successor.Status().Address })
	old.stop()
	exchange(20)
	if conflicts := successor.Status().Conflicts; len(conflicts) > 0 {
		t.Errorf("the successor sees conflicts: %v", conflicts)
	}
}

func TestProbePeer(t *testing.T) {
	a, b := startStrangers(t)
	for _, addr := range []netip.Addr{b.ipv4, b.ipv6} {
		before := b.Status().Traffic.DatagramsReceived.Bytes
		if holder, err := a.ProbePeer(t.Context(), addr); err != nil || holder != b.Status().Address {
			t.Errorf("probing %s gave %v, %v", addr, holder, err)
		}
		if received := b.Status().Traffic.DatagramsReceived.Bytes - before; received < uint64(a.MTU()) {
			t.Errorf("the peer received only %d bytes", received)
		}
	}
	if _, err := a.ProbePeer(t.Context(), b.ipv4.Next()); err == nil || !strings.Contains(err.Error(), "no other host") {
		t.Errorf("probing nobody gave %v", err)
	}
}

func TestCaptureThatIsNotReadHoldsNothingUp(t *testing.T) {
	_, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	a.connectTo(b)
	stream, out := io.Pipe()
	ctx, stop := context.WithCancel(t.Context())
	missed := make(chan uint64)
	go func() {
		n, _ := a.Capture(ctx, out, MaxSnapLen)
		missed <- n
	}()
	file, err := pcapgo.NewReader(stream)
	must(t, err)
	data := randomBytes(200_000)
	for range 2 * datapath.MaxCaptureBytes / len(data) {
		a.uplinks[0].Put(a.tcpFrame(b.ipv4, 1, data, 1900))
		b.expect("the frame", endsWith(data[len(data)-16:]))
	}
	eventually(t, "the capture has the frame", func() bool {
		record, info, err := file.ReadPacketData()
		return err == nil && bytes.HasSuffix(record, data) && time.Since(info.Timestamp) < time.Hour
	})
	stop()
	stream.Close()
	if n := <-missed; n == 0 {
		t.Error("the capture claims to have missed nothing")
	}
}
