package kube

import (
	"context"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

// A watcher follows some objects of one resource.
type watcher struct {
	resource       schema.GroupVersionResource
	labels, fields string
	// keep names the fields of the spec that matter, so that 5,000 nodes take little memory.
	keep []string
	// changed is called with each object, and then with each change.
	changed func(object *unstructured.Unstructured, exists bool)
	// synced is called once changed has seen all that there were at first.
	synced func()
}

func (c *Cluster) follow(ctx context.Context, w watcher) {
	client := c.client.Resource(w.resource)
	informer := cache.NewSharedIndexInformer(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			options.LabelSelector, options.FieldSelector = w.labels, w.fields
			return client.List(ctx, options)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.LabelSelector, options.FieldSelector = w.labels, w.fields
			return client.Watch(ctx, options)
		},
	}, new(unstructured.Unstructured), 0, nil)

	// These fail only on an informer that has started.
	_ = informer.SetTransform(w.trim)
	_ = informer.SetWatchErrorHandler(func(_ *cache.Reflector, err error) {
		if c.events.isNews(w.resource.Resource) {
			c.config.Log.WithError(err).WithField("resource", w.resource.Resource).Warn("Cannot watch the API server")
		}
	})
	registration, _ := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { w.changed(object.(*unstructured.Unstructured), true) },
		UpdateFunc: func(_, object any) { w.changed(object.(*unstructured.Unstructured), true) },
		DeleteFunc: func(object any) {
			if missed, is := object.(cache.DeletedFinalStateUnknown); is {
				object = missed.Obj
			}
			w.changed(object.(*unstructured.Unstructured), false)
		},
	})
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { informer.RunWithContext(ctx) })
	if w.synced != nil && cache.WaitForCacheSync(ctx.Done(), registration.HasSynced) {
		w.synced()
	}
}

func (w watcher) trim(object any) (any, error) {
	whole := object.(*unstructured.Unstructured)
	spec := make(map[string]any)
	for _, field := range w.keep {
		if value, found, _ := unstructured.NestedFieldNoCopy(whole.Object, "spec", field); found {
			spec[field] = value
		}
	}
	whole.Object["spec"] = spec
	delete(whole.Object, "status")
	whole.SetManagedFields(nil)
	whole.SetLabels(nil)
	return whole, nil
}

// uninstallWithin is how long after the definition an uninstall may end an agent. A
// definition that went earlier went by itself, and a stop must not cost pods their links.
const uninstallWithin = 10 * time.Minute

// A removal follows the definition of AddressBlock. That goes with an uninstall,
// which is how the end of the last agent differs from a rollout.
type removal struct {
	mu      sync.Mutex
	began   time.Time // zero while the definition stands
	changed bell
}

func newRemoval() *removal { return &removal{changed: newBell()} }

func (r *removal) note(definition *unstructured.Unstructured, exists bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case exists && definition.GetDeletionTimestamp() == nil:
		r.began = time.Time{}
	case r.began.IsZero():
		r.began = time.Now()
	}
	r.changed.ring()
}

func (c *Cluster) watchDefinition(ctx context.Context) {
	c.follow(ctx, watcher{
		resource: schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"},
		fields:   "metadata.name=" + BlockResource.GroupResource().String(),
		changed:  c.removal.note,
	})
}

// Uninstalled reports whether ib-cni is being removed from the cluster. The news may
// trail the signal to stop, so it waits for up to patience, or until ctx ends.
func (c *Cluster) Uninstalled(ctx context.Context, patience time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		c.removal.mu.Lock()
		removed := time.Since(c.removal.began) < uninstallWithin
		c.removal.mu.Unlock()
		if removed || !c.removal.changed.wait(ctx, patience) {
			return removed
		}
	}
}
