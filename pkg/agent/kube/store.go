package kube

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	apitypes "k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// BlockResource is AddressBlock. Its names, labels and block size are a stored
// format: a release that changed them could claim what an older one holds.
var BlockResource = schema.GroupVersionResource{Group: "ib-cni.github.io", Version: "v1", Resource: "addressblocks"}

const (
	nodeLabel = "ib-cni.github.io/node"
	pkeyLabel = "ib-cni.github.io/pkey"
)

var (
	errClaimed      = errors.New("the block is claimed")
	errUnregistered = errors.New("the node is not registered")
)

// A block is one cell of a partition's grid.
type block struct {
	PKey ib.PKey      `json:"pkey"`
	CIDR netip.Prefix `json:"cidr"`
}

// name is the same on every node, which makes creating the object a lock.
func (b block) name() string {
	return fmt.Sprintf("%04x-%s", uint16(b.PKey), strings.ReplaceAll(b.CIDR.Addr().StringExpanded(), ":", "."))
}

func parseBlock(object *unstructured.Unstructured) (b block, valid bool) {
	pkey, _, _ := unstructured.NestedString(object.Object, "spec", "pkey")
	cidr, _, _ := unstructured.NestedString(object.Object, "spec", "cidr")
	var pkeyErr, cidrErr error
	b.PKey, pkeyErr = ib.ParsePKey(pkey)
	b.CIDR, cidrErr = netip.ParsePrefix(cidr)
	return b, pkeyErr == nil && cidrErr == nil && b.CIDR == cell(b.CIDR.Addr()) && b.name() == object.GetName()
}

// A store is where the claims of all nodes are.
type store interface {
	// create gives errClaimed if any node has the block.
	create(context.Context, block) error
	// remove deletes the object that own saw, and not a later one of its name.
	remove(context.Context, block, apitypes.UID) error
	// own lists this node's blocks as they are now.
	own(context.Context) (map[block]apitypes.UID, error)
	// all lists a partition's blocks as they were a moment ago.
	all(context.Context, ib.PKey) (map[block]apitypes.UID, error)
}

type apiStore struct {
	client  dynamic.ResourceInterface
	node    string
	nodeUID func() apitypes.UID
}

// labelValue stands for a node's name, which may be longer than a label.
func labelValue(node string) string {
	if len(node) <= content.LabelValueMaxLength {
		return node
	}
	return fmt.Sprintf("%.30s-%.16x", node, sha256.Sum256([]byte(node)))
}

func (s apiStore) create(ctx context.Context, b block) error {
	owner := s.nodeUID()
	if owner == "" {
		return errUnregistered
	}
	object := &unstructured.Unstructured{Object: map[string]any{
		"spec": map[string]any{"pkey": b.PKey.String(), "cidr": b.CIDR.String(), "node": s.node},
	}}
	object.SetGroupVersionKind(BlockResource.GroupVersion().WithKind("AddressBlock"))
	object.SetName(b.name())
	object.SetLabels(map[string]string{nodeLabel: labelValue(s.node), pkeyLabel: b.PKey.String()})
	// The garbage collector gives back the blocks of a node that is deleted.
	object.SetOwnerReferences([]metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: s.node, UID: owner}})
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_, err := s.client.Create(ctx, object, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		return errClaimed
	}
	return err
}

func (s apiStore) remove(ctx context.Context, b block, uid apitypes.UID) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	err := s.client.Delete(ctx, b.name(), *metav1.NewPreconditionDeleteOptions(string(uid)))
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return nil
	}
	return err
}

func (s apiStore) own(ctx context.Context) (map[block]apitypes.UID, error) {
	return s.list(ctx, metav1.ListOptions{LabelSelector: nodeLabel + "=" + labelValue(s.node)})
}

func (s apiStore) all(ctx context.Context, pkey ib.PKey) (map[block]apitypes.UID, error) {
	return s.list(ctx, metav1.ListOptions{LabelSelector: pkeyLabel + "=" + pkey.String(), ResourceVersion: "0"})
}

func (s apiStore) list(ctx context.Context, options metav1.ListOptions) (map[block]apitypes.UID, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	list, err := s.client.List(ctx, options)
	if err != nil {
		return nil, err
	}
	blocks := make(map[block]apitypes.UID)
	for _, object := range list.Items {
		if b, valid := parseBlock(&object); valid {
			blocks[b] = object.GetUID()
		}
	}
	return blocks, nil
}

// watchBlocks tells the holder of what others do to this node's blocks.
func (c *Cluster) watchBlocks(ctx context.Context) {
	c.follow(ctx, watcher{
		resource: BlockResource, labels: nodeLabel + "=" + labelValue(c.config.Node), keep: []string{"pkey", "cidr"},
		changed: func(object *unstructured.Unstructured, exists bool) {
			if b, valid := parseBlock(object); valid {
				c.holder.hear(b, exists)
			}
		},
		// A block may have gone between the holder's first list and this one.
		synced: c.holder.doubt,
	})
}
