package kube

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/sirupsen/logrus"
	"golang.org/x/time/rate"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"github.com/ib-cni/ib-cni/pkg/api"
)

const (
	// repeatAfter keeps a lasting fault in sight: the API server drops events after an hour.
	repeatAfter = 30 * time.Minute
	// retryAfter takes its place for an event that did not reach the API server.
	retryAfter    = time.Minute
	maxRemembered = 1024
	maxQueued     = 64
	maxMessageLen = 1024
)

var eventResource = schema.GroupVersionResource{Version: "v1", Resource: "events"}

// An event is about a pod, or about the node if it names none.
type event struct {
	pod             api.Pod
	normal          bool
	reason, message string
}

// events says each thing once in repeatAfter, and never makes its caller wait.
type events struct {
	node  string
	log   logrus.FieldLogger
	queue chan event

	mu   sync.Mutex
	said *simplelru.LRU[string, time.Time]
}

func newEvents(config Config) *events {
	said, _ := simplelru.NewLRU[string, time.Time](maxRemembered, nil) // it refuses only a size below 1
	return &events{node: config.Node, log: config.Log, queue: make(chan event, maxQueued), said: said}
}

func (e *events) isNews(topic string) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if last, found := e.said.Get(topic); found && time.Since(last) < repeatAfter {
		return false
	}
	e.said.Add(topic, time.Now())
	return true
}

// forget lets a topic be news again.
func (e *events) forget(topic string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.said.Remove(topic)
}

// retry lets a topic be news again soon, and not at once: every node may be failing alike.
func (e *events) retry(topic string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.said.Add(topic, time.Now().Add(retryAfter-repeatAfter))
}

func (ev event) topic() string { return fmt.Sprint(ev) }

// post reports whether the event is news.
func (e *events) post(ev event) bool {
	if !e.isNews(ev.topic()) {
		return false
	}
	select {
	case e.queue <- ev:
	default:
		e.forget(ev.topic())
	}
	return true
}

// warnNode is for faults that nothing else has logged.
func (e *events) warnNode(reason, message string) {
	if e.post(event{reason: reason, message: message}) {
		e.log.WithField("reason", reason).Warn(message)
	}
}

func (e *events) send(ctx context.Context, client dynamic.Interface) {
	// Most of the node's requests are left for claiming blocks.
	limiter := rate.NewLimiter(1, RequestBurst/2)
	for limiter.Wait(ctx) == nil {
		select {
		case <-ctx.Done():
		case ev := <-e.queue:
			object := e.object(ev)
			request, cancel := context.WithTimeout(ctx, requestTimeout)
			_, err := client.Resource(eventResource).Namespace(object.GetNamespace()).Create(request, object, metav1.CreateOptions{})
			cancel()
			if err != nil {
				e.retry(ev.topic())
				e.log.WithError(err).WithField("reason", ev.reason).Debug("Cannot post an event")
			}
		}
	}
}

func (e *events) object(ev event) *unstructured.Unstructured {
	// kubectl describe finds a node's events by its name in place of the UID.
	namespace, about := metav1.NamespaceDefault, map[string]any{"apiVersion": "v1", "kind": "Node", "name": e.node, "uid": e.node}
	if ev.pod.Name != "" {
		namespace = ev.pod.Namespace
		about = map[string]any{"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": ev.pod.Name, "uid": ev.pod.UID}
	}
	severity := "Warning"
	if ev.normal {
		severity = "Normal"
	}
	now := time.Now().UTC().Format(time.RFC3339)
	return &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "v1", "kind": "Event",
		"metadata":       map[string]any{"namespace": namespace, "generateName": "ib-cni-"},
		"involvedObject": about, "source": map[string]any{"component": "ib-agent", "host": e.node},
		"type": severity, "reason": ev.reason, "message": fmt.Sprintf("%.*s", maxMessageLen, ev.message),
		"count": int64(1), "firstTimestamp": now, "lastTimestamp": now,
	}}
}
