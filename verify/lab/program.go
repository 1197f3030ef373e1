package lab

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"

	"fastlet-egress/verify/isolate"
)

// Program is Main for a command: it enters isolation, calls run as a test would
// be called, and exits, with 1 if that failed. The command is what the user typed.
func Program(command string, run func(T)) {
	if err := Enter(); err != nil {
		fmt.Fprintln(os.Stderr, isolate.Explain(err, command))
		os.Exit(1)
	}
	if !Scope(run) {
		os.Exit(1)
	}
	os.Exit(0)
}

// Scope calls run and then its cleanups, and reports whether all went well.
// It lets a program use one lab after another.
func Scope(run func(T)) bool {
	s := new(scope)
	call(func() { run(s) })
	for _, cleanup := range slices.Backward(s.cleanups) {
		call(cleanup)
	}
	return !s.Failed()
}

// call gives f a goroutine for Fatalf to end.
func call(f func()) {
	var wg sync.WaitGroup
	wg.Go(f)
	wg.Wait()
}

type scope struct {
	mu       sync.Mutex
	failed   bool
	cleanups []func()
}

func (*scope) Helper() {}

func (s *scope) Cleanup(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleanups = append(s.cleanups, f)
}

func (s *scope) Failed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failed
}

func (*scope) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

func (s *scope) Errorf(format string, args ...any) {
	s.Logf("FAILED: "+format, args...)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failed = true
}

func (s *scope) Fatalf(format string, args ...any) {
	s.Errorf(format, args...)
	runtime.Goexit()
}

func (s *scope) Skipf(format string, args ...any) { s.Fatalf(format, args...) }
