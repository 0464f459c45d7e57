package partition

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
)

// Attach gives a pod an interface and returns once it can send. On failure nothing
// is left, and the addresses are claimed as they were before.
func (p *Partition) Attach(ctx context.Context, request Request) (Attachment, error) {
	if err := request.validate(); err != nil {
		return Attachment{}, err
	}
	inside, err := p.openPod(request.Netns)
	if err != nil {
		return Attachment{}, err
	}
	defer inside.Close()

	p.mu.Lock()
	pod, err := p.admit(request)
	p.mu.Unlock()
	if err != nil {
		return Attachment{}, err
	}
	defer p.busy.Done()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.ctx, cancel)()

	if err := p.connect(ctx, pod, inside); err != nil {
		return Attachment{}, errors.Join(err, p.remove(pod, true))
	}
	return pod.Attachment, nil
}

func (p *Partition) openPod(file *os.File) (*netdev.Namespace, error) {
	inside, err := netdev.OpenFile(file)
	if errors.Is(err, netdev.ErrNoNamespace) {
		return nil, fmt.Errorf("CNI_NETNS is %w", ErrNoNamespace)
	} else if err != nil {
		return nil, err
	}
	if inside.Is(p.manager.host) || inside.Is(p.bridge.Namespace) {
		return nil, errors.Join(fmt.Errorf("CNI_NETNS is the node's own, and %w", ErrNoNamespace), inside.Close())
	}
	return inside, nil
}

// connect makes the veth and sets up both ends. The filter passes nothing from a
// link that it does not know, so the pod has no moment in which it is unchecked.
func (p *Partition) connect(ctx context.Context, pod *pod, inside *netdev.Namespace) error {
	if err := p.addLink(pod, inside); err != nil {
		return err
	}
	far := farEnd{Namespace: inside, index: pod.link.ParentIndex, name: pod.IfName}
	if pod.Routed {
		if err := pod.side.NoLinkLocal(pod.index()); err != nil {
			return err
		}
	}
	if err := far.raise(ctx, pod.side.Namespace, pod.index(), pod.takesAddresses()); err != nil {
		return err
	}
	if pod.Routed {
		if err := p.routeTo(pod); err != nil {
			return err
		}
	}
	linkLocal, err := far.addAddresses(ctx, pod.Addresses, pod.LinkLocal, !pod.Routed)
	if err != nil {
		return err
	}
	if err := far.addRoutes(pod.Routes); err != nil {
		return err
	}
	if !linkLocal.IsValid() {
		if err := p.dropLinkLocal(pod); err != nil {
			return err
		}
	}
	if err := p.announce(ctx, pod); err != nil {
		return err
	}
	return p.finish(pod)
}

func (p *Partition) addLink(pod *pod, inside *netdev.Namespace) (err error) {
	mac := pod.mac
	far := netdev.End{Name: pod.IfName, MAC: mac[:], MTU: pod.MTU}
	var link *netlink.LinkAttrs
	if pod.Routed {
		link, err = p.addRoutedLink(pod.Link, far, inside)
	} else {
		link, err = p.bridge.addPort(pod.Link, far, inside)
	}
	if errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("interface name %q is %w in the pod", pod.IfName, ErrInUse)
	} else if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	pod.link, pod.LinkMAC = link, link.HardwareAddr.String()
	pod.side.pods[link.Index] = pod
	return errors.Join(p.watchClaims(pod), pod.side.filter.Set(link.Index, pod.permit()))
}

func (p *Partition) dropLinkLocal(pod *pod) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.owners, pod.LinkLocal)
	p.release(pod.LinkLocal)
	pod.LinkLocal = netip.Addr{}
	return pod.side.filter.Set(pod.index(), pod.permit())
}

// announce returns once hosts on the fabric can find the pod.
func (p *Partition) announce(ctx context.Context, pod *pod) error {
	p.mu.Lock()
	p.assign(pod)
	instance, mac := p.instance, pod.mac
	if pod.Routed {
		mac = p.router.mac
	}
	p.mu.Unlock()
	if instance == nil {
		return nil
	}
	return instance.awaitPod(ctx, pod, mac)
}

func (p *Partition) finish(pod *pod) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if pod.isGone() {
		return fmt.Errorf("interface %q was deleted while it was being set up", pod.IfName)
	}
	pod.attached = true
	for _, addr := range addrsOf(pod.Addresses) {
		delete(p.claims, addr)
	}
	if pod.reviewDue {
		pod.reviewDue = false
		p.reviewSoon(pod)
	}
	return nil
}

// Detach removes an attachment and releases its addresses. It succeeds if the link,
// or the whole attachment, is gone already.
func (p *Partition) Detach(attachment Attachment) error {
	p.mu.Lock()
	pod := p.pods[attachment.Link]
	if pod == nil {
		p.mu.Unlock()
		return nil
	}
	pod.attached = false
	err := p.enter()
	p.mu.Unlock()
	if err != nil {
		return err
	}
	defer p.busy.Done()
	return p.remove(pod, false)
}

// remove returns as soon as the pod's link is out of sight. The caller has entered
// the partition.
func (p *Partition) remove(pod *pod, keepClaims bool) error {
	if pod.link != nil && !pod.isGone() {
		result := make(chan error, 1)
		p.busy.Go(func() { result <- pod.side.Remove(pod.index()) })
		select {
		case <-pod.gone:
		case err := <-result:
			if err != nil {
				return err
			}
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.pods[pod.Link] != pod {
		return nil
	}
	var claimed []netip.Addr
	for _, addr := range addrsOf(pod.Addresses) {
		if keepClaims && p.claims[addr] {
			claimed = append(claimed, addr)
		}
	}
	p.strike(pod)
	for _, addr := range claimed {
		p.defend(addr)
	}
	if pod.link == nil {
		return nil
	}
	delete(pod.side.pods, pod.index())
	return pod.side.filter.Delete(pod.index())
}
