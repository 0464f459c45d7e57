package kube

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/agent/install"
)

// A memo is a file in the run directory with what the API server said last. A change
// of format takes a new name.
type memo[T any] struct {
	path string
	log  logrus.FieldLogger
}

func newMemo[T any](config Config, name string) memo[T] {
	return memo[T]{filepath.Join(config.RunDir, name), config.Log}
}

// read returns the zero value if there is nothing to go by.
func (m memo[T]) read() (value T) {
	text, err := os.ReadFile(m.path)
	if err == nil {
		err = json.Unmarshal(text, &value)
	}
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return value
	}
	m.log.WithError(err).WithField("file", m.path).Warn("Passing over what an earlier agent noted")
	return *new(T)
}

func (m memo[T]) write(value T) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return install.File(m.path, text, 0o600)
}
