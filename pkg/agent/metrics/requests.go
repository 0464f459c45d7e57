package metrics

import (
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ib-cni/ib-cni/pkg/api"
)

var cniVerbs = []api.Verb{api.Add, api.Del, api.Check, api.Status, api.GC}

// requests measures the plugin's calls.
type requests struct {
	counts    *prometheus.CounterVec
	durations *prometheus.HistogramVec
}

func newRequests() *requests {
	r := &requests{
		counts: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "ib_cni_requests_total", Help: "CNI calls that reached the agent.",
		}, []string{"verb", "result"}),
		durations: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "ib_cni_request_duration_seconds", Help: "How long the agent worked on CNI calls.",
			Buckets: prometheus.ExponentialBuckets(0.001, 3, 10),
		}, []string{"verb"}),
	}
	// A series that began at one would hide the first failure from rate().
	for _, verb := range cniVerbs {
		r.counts.WithLabelValues(string(verb), "ok")
		r.counts.WithLabelValues(string(verb), "error")
		r.durations.WithLabelValues(string(verb))
	}
	return r
}

// Observe is for [agent.Config.OnRequest].
func (r *requests) Observe(verb api.Verb, took time.Duration, err error) {
	if !slices.Contains(cniVerbs, verb) {
		return
	}
	result := "ok"
	if err != nil {
		result = "error"
	}
	r.counts.WithLabelValues(string(verb), result).Inc()
	r.durations.WithLabelValues(string(verb)).Observe(took.Seconds())
}
