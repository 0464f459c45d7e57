//go:build k8s

package k8s

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/test/cluster"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func testRollout(s suite, client, server *lab.Namespace, serverAddrs []netip.Addr) {
	rolling, done := context.WithCancel(s.Context())
	var traffic errgroup.Group
	defer func() {
		done()
		s.must(traffic.Wait())
	}()
	for _, from := range []*lab.Namespace{client, s.cluster.Nodes[0].Namespace} {
		for _, addr := range serverAddrs {
			conn := s.dialEcho(from, server, addr)
			traffic.Go(func() error {
				longest, err := converse(rolling, conn)
				s.Logf("%s to %v: the longest round trip took %v", from.Name, addr, longest.Round(time.Millisecond))
				return err
			})
		}
	}
	s.restartAgents()
	logs := s.kubectl("logs --namespace=kube-system --selector=app.kubernetes.io/component=agent --tail=-1")
	if strings.Count(logs, "Taking over") < len(s.cluster.Nodes) {
		s.Errorf("not every new agent took over from a running one:\n%s", logs)
	}
}

func (s suite) dialEcho(from, to *lab.Namespace, addr netip.Addr) net.Conn {
	listener, err := to.ListenTCP(netip.AddrPortFrom(addr, 0))
	s.must(err)
	defer listener.Close()
	conn, err := from.Dial(scene.Patient(s), "tcp", listener.Addr().String())
	s.must(err)
	echo, err := listener.Accept()
	s.must(err)
	go func() {
		defer echo.Close()
		_, _ = io.Copy(echo, echo) // the other end sees any failure
	}()
	return conn
}

// converse exchanges data on one connection until ctx has ended, and once more.
func converse(ctx context.Context, conn net.Conn) (longest time.Duration, err error) {
	defer conn.Close()
	sent, received := make([]byte, 16<<10), make([]byte, 16<<10)
	for last := false; !last; time.Sleep(10 * time.Millisecond) {
		last = ctx.Err() != nil
		rand.Read(sent)
		start := time.Now()
		if err = conn.SetDeadline(start.Add(cluster.Patience)); err == nil {
			_, err = conn.Write(sent)
		}
		if err == nil {
			_, err = io.ReadFull(conn, received)
		}
		if err == nil && !bytes.Equal(sent, received) {
			err = lab.ErrCorrupt
		}
		if err != nil {
			return longest, fmt.Errorf("the connection to %v broke: %w", conn.RemoteAddr(), err)
		}
		longest = max(longest, time.Since(start))
	}
	return longest, nil
}
