package commands

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"
)

const (
	// poolLabel is the label that the pool controller gives a pool's pods.
	poolLabel = "fast-sandbox.io/pool"

	defaultParallel = 16
	maxParallel     = 1024
)

var labelValue = regexp.MustCompile(`^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$`)

// daemons is whom a command asks: the daemon on this machine or, with --pool, --selector or
// --pod, the daemons of some pods. A command is written once for both. It calls find if it
// concerns one sandbox, and askAll if it concerns every daemon.
//
// The command itself always runs here, and only its requests travel. So the files that
// it is given are read on this machine, and a pod's text is made printable here.
type daemons struct {
	flags       *pflag.FlagSet
	addr, token string

	pool, selector, pod string
	kubectl             kubectl
	parallel            int
	podTimeout          time.Duration

	changes bool // the command changes a sandbox, so it must not guess which
	listed  []*daemon
}

// withDaemons gives a command the flags that choose whom it asks.
func withDaemons(cmd *cobra.Command) *daemons {
	f := cmd.Flags()
	ds := &daemons{flags: f}
	f.StringVar(&ds.addr, "http-addr", "", "where egress listens (default $"+envAddr+", or "+defaultAddr+")")
	f.StringVar(&ds.token, "token", "", "a sidecar's token (default $"+envToken+")")
	f.StringVar(&ds.pool, "pool", "", "ask the pods of this SandboxPool, through kubectl")
	f.StringVarP(&ds.selector, "selector", "l", "", "ask the pods with these labels, through kubectl")
	f.StringVar(&ds.pod, "pod", "", "ask this one pod, through kubectl")
	f.StringVarP(&ds.kubectl.namespace, "namespace", "n", "", "the pods' namespace (default kubectl's)")
	f.BoolVarP(&ds.kubectl.allNamespaces, "all-namespaces", "A", false, "look for the pods in every namespace")
	f.StringVarP(&ds.kubectl.container, "container", "c", "egress", "the container that runs egress")
	f.StringVar(&ds.kubectl.context, "context", "", "the kubeconfig context (default kubectl's)")
	f.StringVar(&ds.kubectl.kubeconfig, "kubeconfig", "", "the kubeconfig file (default kubectl's)")
	f.IntVar(&ds.parallel, "parallel", defaultParallel, "how many pods to ask at a time")
	f.DurationVar(&ds.podTimeout, "pod-timeout", requestTimeout, "how long to wait for each pod")
	return ds
}

// remote reports whether the command asks pods. An empty --pool counts, so that an unset
// shell variable is refused and does not send a change to the daemon on this machine.
func (ds *daemons) remote() bool { return asksPods(ds.flags) }

func asksPods(flags *pflag.FlagSet) bool {
	return flags.Changed("pool") || flags.Changed("selector") || flags.Changed("pod")
}

func (ds *daemons) checkFlags() error {
	if !ds.remote() {
		for _, name := range []string{"namespace", "all-namespaces", "container", "context", "kubeconfig", "parallel", "pod-timeout"} {
			if ds.flags.Changed(name) {
				return fmt.Errorf("--%s needs --pool, --selector or --pod", name)
			}
		}
		return nil
	}
	switch {
	case ds.flags.Changed("pool") && !labelValue.MatchString(ds.pool):
		return fmt.Errorf("--pool: %q is not the name of a pool", ds.pool)
	case ds.flags.Changed("selector") && ds.selector == "":
		return errors.New("--selector is empty, and would select every pod")
	case ds.flags.Changed("pod") && ds.pod == "":
		return errors.New("--pod is empty")
	case ds.flags.Changed("http-addr") || ds.flags.Changed("token"):
		return fmt.Errorf("--http-addr and --token are for the egress on this machine; a pod is asked with its own %s and %s", envAddr, envToken)
	case ds.parallel < 1 || ds.parallel > maxParallel:
		return fmt.Errorf("--parallel: want 1 to %d", maxParallel)
	case ds.podTimeout <= 0:
		return errors.New("--pod-timeout: want a time above zero, such as 30s")
	}
	return nil
}

// list returns the daemons, in the order of their pods' names. There is at least one.
func (ds *daemons) list(out *output) ([]*daemon, error) {
	if ds.listed != nil {
		return ds.listed, nil
	}
	if err := ds.checkFlags(); err != nil {
		return nil, err
	}
	if !ds.remote() {
		d, err := localDaemon(ds.addr, ds.token)
		if err != nil {
			return nil, err
		}
		ds.listed = []*daemon{d}
		return ds.listed, nil
	}
	running, err := ds.listPods(out.cmd.Context(), out.notef)
	ds.listed = running
	return running, err
}

// listPods asks the cluster for the pods that have been chosen, and notes those that do not run.
func (ds *daemons) listPods(ctx context.Context, notef func(string, ...any)) ([]*daemon, error) {
	selector := ds.selector
	if ds.pool != "" && selector != "" {
		selector = poolLabel + "=" + ds.pool + "," + selector
	} else if ds.pool != "" {
		selector = poolLabel + "=" + ds.pool
	}
	pods, err := ds.kubectl.pods(ctx, selector, ds.pod, ds.podTimeout, notef)
	if err != nil {
		return nil, err
	}
	var running []*daemon
	for _, p := range pods {
		name := p.Metadata.Name
		if ds.kubectl.allNamespaces {
			name = p.Metadata.Namespace + "/" + name
		}
		if !p.mayRun() {
			notef("pod %s was not asked, because it is %s", name, p.Status.Phase)
			continue
		}
		running = append(running, &daemon{pod: name, host: "pod", transport: &podTransport{kubectl: &ds.kubectl, pod: p}, timeout: ds.podTimeout})
	}
	if len(running) == 0 {
		return nil, ds.kubectl.noPods(selector, ds.pod)
	}
	return running, nil
}

// podError is an error of one pod.
type podError struct {
	pod   string
	cause error
}

func (e podError) Error() string { return "pod " + e.pod + ": " + e.cause.Error() }
func (e podError) Unwrap() error { return e.cause }

// withoutPod is for an error that is shown beside its pod's name.
func withoutPod(err error) error {
	var ofPod podError
	if errors.As(err, &ofPod) {
		return ofPod.cause
	}
	return err
}

var errInterrupted = errors.New("interrupted")

// answer is what one daemon has said.
type answer[T any] struct {
	*daemon
	value T
	err   error // always nil in what askAll and askEach return
}

// askAll asks every daemon. See askEach.
func askAll[T any](out *output, ds *daemons, ask func(context.Context, *daemon) (T, error)) ([]answer[T], error) {
	all, err := ds.list(out)
	if err != nil {
		return nil, err
	}
	return askEach(out, ds, all, ask)
}

// askEach calls ask for several daemons at a time, so ask must not print. It returns the
// answers in the order of the daemons. A pod for which ask fails is left out: it is named
// after the command's output, and the command exits with 2. askEach itself fails only if
// there is no answer at all.
func askEach[T any](out *output, ds *daemons, whom []*daemon, ask func(context.Context, *daemon) (T, error)) ([]answer[T], error) {
	results := askSideBySide(out, ds, whom, ask)
	if err := out.cmd.Context().Err(); err != nil {
		return nil, errInterrupted
	}
	if len(results) == 1 && results[0].err != nil {
		return nil, results[0].err
	}
	var answers []answer[T]
	for _, result := range results {
		if result.err != nil {
			out.podFailed(result.pod, result.err)
		} else {
			answers = append(answers, result)
		}
	}
	if len(answers) == 0 {
		return nil, fmt.Errorf("none of the %d pods answered", len(results))
	}
	return answers, nil
}

// askSideBySide returns each daemon's answer or error.
func askSideBySide[T any](out *output, ds *daemons, whom []*daemon, ask func(context.Context, *daemon) (T, error)) []answer[T] {
	progress := newProgress(out, len(whom))
	defer progress.erase()
	results := make([]answer[T], len(whom))
	var asking errgroup.Group
	asking.SetLimit(ds.parallel)
	for i, d := range whom {
		asking.Go(func() error {
			value, err := ask(out.cmd.Context(), d)
			results[i] = answer[T]{d, value, err}
			progress.advance()
			return nil
		})
	}
	_ = asking.Wait() // the errors are in the results
	return results
}
