package kube

import (
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

func TestOnlyARecentRemovalIsAnUninstall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, definition := &Cluster{removal: newRemoval()}, new(unstructured.Unstructured)
		want := func(uninstalled bool, when string) {
			t.Helper()
			if c.Uninstalled(t.Context(), 5*time.Second) != uninstalled {
				t.Errorf("%s: want %v", when, uninstalled)
			}
		}
		want(false, "with no news")
		c.removal.note(definition, true)
		want(false, "with the definition in place")
		time.AfterFunc(time.Second, func() { c.removal.note(definition, false) })
		want(true, "when the news trails the signal")
		c.removal.note(definition, true)
		want(false, "with the definition back")
		c.removal.note(definition, false)
		time.Sleep(time.Hour)
		want(false, "an hour after the definition went")
	})
}
