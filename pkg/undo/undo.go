// Package undo unwinds a set-up of many steps, whether it failed half way or has
// served its time.
package undo

import (
	"errors"
	"slices"
)

// A Stack holds the inverse of each step taken so far. The zero value is empty.
type Stack []func() error

// Push records how to take back the step that just succeeded.
func (s *Stack) Push(inverse func() error) { *s = append(*s, inverse) }

// Unwind takes back every step, the last one first, and carries on past errors.
func (s *Stack) Unwind() error {
	var faults []error
	for _, inverse := range slices.Backward(*s) {
		faults = append(faults, inverse())
	}
	*s = nil
	return errors.Join(faults...)
}

// UnwindOnError is deferred with the address of a function's named error result.
func (s *Stack) UnwindOnError(err *error) {
	if *err != nil {
		*err = errors.Join(*err, s.Unwind())
	}
}
