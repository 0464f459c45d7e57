package hermon

import (
	"fmt"
	"io"
	"sync"
)

// An object is the part of every verbs object that knows what it stands on and
// what stands on it, so that nothing is freed while in use.
type object struct {
	kind    string
	parents []*object

	mu     sync.Mutex
	users  int
	closed bool
}

// create runs build with the parents held, and keeps them held if it succeeds.
func (o *object) create(kind string, build func() error, parents ...*object) error {
	o.kind = kind
	for _, parent := range parents {
		if err := parent.hold(); err != nil {
			o.releaseParents()
			return fmt.Errorf("create %s: %w", kind, err)
		}
		o.parents = append(o.parents, parent)
	}
	err := build()
	if err != nil {
		o.releaseParents()
	}
	return err
}

func (o *object) hold() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed {
		return fmt.Errorf("%s is %w", o.kind, ErrClosed)
	}
	o.users++
	return nil
}

// checkOpen keeps a late call away from a driver's freed memory.
func (o *object) checkOpen() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed {
		return fmt.Errorf("%s is %w", o.kind, ErrClosed)
	}
	return nil
}

func (o *object) release() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.users--
}

func (o *object) releaseParents() {
	for _, parent := range o.parents {
		parent.release()
	}
	o.parents = nil
}

// destroy frees the object unless it has users. If the driver then fails, as it
// may on a dead card, the object still counts as gone: nothing could be retried.
func (o *object) destroy(driver io.Closer) error {
	if err := o.markClosed(); err != nil {
		return err
	}
	defer o.releaseParents()
	if err := driver.Close(); err != nil {
		return fmt.Errorf("destroy %s: %w", o.kind, err)
	}
	return nil
}

func (o *object) markClosed() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed {
		return fmt.Errorf("%s is %w", o.kind, ErrClosed)
	}
	if o.users > 0 {
		return fmt.Errorf("%s is %w (users: %d)", o.kind, ErrBusy, o.users)
	}
	o.closed = true
	return nil
}
