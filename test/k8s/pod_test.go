//go:build k8s

package k8s

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"github.com/ib-cni/ib-cni/test/cluster"
	"github.com/ib-cni/ib-cni/test/lab"
)

// A pod serves its name over HTTP, and is ready once the kubelet's probe gets it.
type pod struct {
	name, namespace string
	node            *cluster.Node
	handler         string
	hostPort        int
}

func (p pod) manifest() string {
	return fmt.Sprintf(`---
apiVersion: v1
kind: Pod
metadata: {name: %s, namespace: %s, labels: {app: %[1]s}}
spec:
  nodeName: %[3]s
  runtimeClassName: %s
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 0
  containers:
    - name: web
      image: %s
      ports: [{containerPort: 80, hostPort: %d}]
      readinessProbe: {httpGet: {port: 80}, periodSeconds: 2, timeoutSeconds: 30}
`, p.name, cmp.Or(p.namespace, "default"), p.node.Name, p.handler, cluster.WebServer, p.hostPort)
}

// start returns the network of each pod, once all are ready.
func (s suite) start(pods ...pod) (networks []*lab.Namespace) {
	s.Helper()
	var manifests string
	for _, p := range pods {
		manifests += p.manifest()
	}
	// A new namespace takes pods only once it has its service account.
	s.eventually(func() error { return s.cluster.Apply(manifests) })
	for _, p := range pods {
		s.kubectl("wait --for=condition=Ready pod/%s --namespace=%s %s", p.name, cmp.Or(p.namespace, "default"), timeout)
		networks = append(networks, s.networkOf(p.name))
	}
	return networks
}

func (s suite) networkOf(pod string) *lab.Namespace {
	s.Helper()
	network, err := cluster.PodNetwork(pod)
	s.must(err)
	return network
}

// addresses returns an interface's IPv4 and IPv6 address, and fails unless it has just those.
func (s suite) addresses(in *lab.Namespace, ifname string) (found []netip.Addr) {
	s.Helper()
	s.must(in.Do(func() error {
		link, err := net.InterfaceByName(ifname)
		if err != nil {
			return err
		}
		addresses, err := link.Addrs()
		for _, address := range addresses {
			if addr := netip.MustParsePrefix(address.String()).Addr(); addr.IsGlobalUnicast() {
				found = append(found, addr)
			}
		}
		return err
	}))
	if len(found) != 2 || !found[0].Is4() || !found[1].Is6() {
		s.Fatalf("%s of %s has %v", ifname, in.Name, found)
	}
	return found
}

// controlPlane is a host with no route to any pod.
var controlPlane = &lab.Namespace{Name: "the control plane", Path: "/proc/1/ns/net"}

// fetch waits until the named pod answers at an address.
func (s suite) fetch(from *lab.Namespace, addr netip.Addr, port uint16, pod string) {
	s.Helper()
	client := http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{DialContext: from.Dial, DisableKeepAlives: true}}
	s.eventually(func() error {
		response, err := client.Get("http://" + netip.AddrPortFrom(addr, port).String())
		if err != nil {
			return fmt.Errorf("from %s: %w", from.Name, err)
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if err == nil && strings.TrimSpace(string(body)) != pod {
			err = fmt.Errorf("from %s, %v answers %q and not %q", from.Name, addr, body, pod)
		}
		return err
	})
}
