package kube

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sirupsen/logrus"
	"k8s.io/client-go/rest"
)

// An absentServer counts the requests that it fails.
type absentServer struct{ requests atomic.Int64 }

func (s *absentServer) RoundTrip(*http.Request) (*http.Response, error) {
	s.requests.Add(1)
	return nil, errors.New("away")
}

func TestAnEventThatWasLostIsPostedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, server := logrus.New(), new(absentServer)
		log.SetOutput(io.Discard)
		c, err := New(Config{API: &rest.Config{Host: "127.0.0.1", Transport: server}, Node: "a", Log: log})
		if err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go c.events.send(ctx, c.client)
		for start := time.Now(); time.Since(start) < 5*retryAfter/2; time.Sleep(lookEvery) {
			c.events.post(event{reason: "PortDown"})
		}
		if got := server.requests.Load(); got != 3 {
			t.Errorf("a lasting fault was posted %d times, want 3", got)
		}
	})
}
