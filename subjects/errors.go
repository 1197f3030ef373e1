package subjects

import (
	"errors"
	"fmt"
)

// The kinds of refusal. Any other error is a failure of the kernel or the disk.
var (
	ErrInvalid      = errors.New("invalid request")
	ErrNotFound     = errors.New("not found")
	ErrConflict     = errors.New("conflict")
	ErrUnavailable  = errors.New("unavailable")
	ErrPrecondition = errors.New("precondition failed")
)

type refusal struct {
	kind    error
	message string
}

func refuse(kind error, format string, args ...any) error {
	return refusal{kind, fmt.Sprintf(format, args...)}
}

func (e refusal) Error() string { return e.message }
func (e refusal) Unwrap() error { return e.kind }
