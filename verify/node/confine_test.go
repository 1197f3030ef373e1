//go:build node

package node_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A kubelet and a container runtime expect to own their machine. This file keeps
// them from it: they get namespaces and cgroups of their own, a read-only view
// of the machine's files, and plain files in place of the machine-wide sysctls.

// outerCgroupVar names the cgroup namespace that was left. It is not a plain
// flag, so that a stray value cannot make the machine's namespace pass for ours.
const outerCgroupVar = "EGRESS_NODE_CONFINED_FROM"

const cgroupRoot = "/sys/fs/cgroup"

// hierarchy is one line of /proc/self/cgroup.
type hierarchy struct {
	controllers string // empty for cgroup v2
	path        string
}

func (h hierarchy) mountPoint() string {
	if h.controllers == "" {
		return cgroupRoot + "/unified"
	}
	return filepath.Join(cgroupRoot, strings.TrimPrefix(h.controllers, "name="))
}

func readHierarchies() ([]hierarchy, error) {
	text, err := os.ReadFile("/proc/self/cgroup")
	var hierarchies []hierarchy
	for line := range strings.Lines(string(text)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		hierarchies = append(hierarchies, hierarchy{controllers: fields[1], path: fields[2]})
	}
	return hierarchies, err
}

func inOwnCgroups() bool {
	outer := os.Getenv(outerCgroupVar)
	here, err := os.Readlink("/proc/self/ns/cgroup")
	return err == nil && strings.HasPrefix(outer, "cgroup:[") && outer != here
}

// rerunInOwnCgroups runs this program again, in new cgroups that it removes
// afterwards. Each is a child of the cgroup that we are in, whose limits still hold.
func rerunInOwnCgroups() (err error) {
	hierarchies, err := readHierarchies()
	if err != nil {
		return err
	}
	if os.Geteuid() != 0 || len(hierarchies) == 1 {
		// Under cgroup v2 alone, a cgroup that has processes cannot give controllers to its children.
		return errors.New("these tests need root, and a machine with cgroup v1")
	}
	// From here on an interrupt must not skip the removal.
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT, unix.SIGHUP)
	var cgroups []string
	defer func() { err = errors.Join(err, removeCgroups(cgroups)) }()
	for _, h := range hierarchies {
		cgroup := filepath.Join(h.mountPoint(), h.path, "egress-node-"+strconv.Itoa(os.Getpid()))
		if err := os.Mkdir(cgroup, 0o755); err != nil {
			return err
		}
		cgroups = append(cgroups, cgroup)
		if h.controllers == "cpuset" {
			if err := inheritCPUSet(cgroup); err != nil {
				return err
			}
		}
	}
	return rerunIn(cgroups, signals)
}

func inheritCPUSet(cgroup string) error {
	for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
		value, err := os.ReadFile(filepath.Join(filepath.Dir(cgroup), file))
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(cgroup, file), value, 0); err != nil {
			return err
		}
	}
	return nil
}

func rerunIn(cgroups []string, signals <-chan os.Signal) error {
	outer, err := os.Readlink("/proc/self/ns/cgroup")
	if err != nil {
		return err
	}
	const joinAndUnshare = `while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; exec unshare --cgroup --uts --ipc "$@"`
	child := exec.Command("sh", slices.Concat([]string{"-ec", joinAndUnshare, "sh"}, cgroups, []string{"--"}, os.Args)...)
	child.Env = append(os.Environ(), outerCgroupVar+"="+outer, "CGO_ENABLED=0")
	child.Stdout, child.Stderr = os.Stdout, os.Stderr
	child.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL}
	runtime.LockOSThread() // the parent-death signal is tied to the thread that forks
	if err := child.Start(); err != nil {
		return err
	}
	go func() {
		<-signals
		_ = child.Process.Kill() // it may have just exited
	}()
	return child.Wait()
}

// removeCgroups tries for a while, as the kernel takes time to end the processes.
func removeCgroups(cgroups []string) (err error) {
	for range 150 {
		err = nil
		for _, cgroup := range cgroups {
			err = errors.Join(err, removeCgroup(cgroup))
		}
		if err == nil {
			return nil
		}
		time.Sleep(200 * time.Millisecond)
	}
	return fmt.Errorf("cgroups are left on the machine: %w", err)
}

func removeCgroup(cgroup string) error {
	entries, err := os.ReadDir(cgroup)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if entry.IsDir() {
			err = errors.Join(err, removeCgroup(filepath.Join(cgroup, entry.Name())))
		}
	}
	if err != nil {
		return err
	}
	return os.Remove(cgroup)
}

// kubeletSysctls are the machine-wide settings that the kubelet would change, with the values that it wants.
var kubeletSysctls = map[string]string{
	"vm/overcommit_memory":      "1",
	"vm/panic_on_oom":           "0",
	"kernel/panic":              "10",
	"kernel/panic_on_oops":      "1",
	"kernel/keys/root_maxkeys":  "1000000",
	"kernel/keys/root_maxbytes": "25000000",
}

// mounter stops at the first error, so that no step runs without the guards before it.
type mounter struct{ err error }

func (m *mounter) do(what string, step func() error) {
	if m.err == nil {
		if err := step(); err != nil {
			m.err = fmt.Errorf("%s: %w", what, err)
		}
	}
}

func (m *mounter) mount(source, target, kind string, flags uintptr, options string) {
	m.do("mount "+target, func() error { return unix.Mount(source, target, kind, flags, options) })
}

func (m *mounter) setAttributes(target string, flags uint, attributes unix.MountAttr) {
	m.do("change the mount "+target, func() error { return unix.MountSetattr(unix.AT_FDCWD, target, flags, &attributes) })
}

// shieldMachine is for the first process of the lab's namespaces, whose /proc and /run are private already.
func shieldMachine() error {
	if os.Getpid() != 1 || !inOwnCgroups() {
		return errors.New("not in namespaces of our own")
	}
	hierarchies, err := readHierarchies()
	m := &mounter{err: err}
	readOnly := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}
	m.setAttributes("/", unix.AT_RECURSIVE, readOnly)
	for _, ours := range []string{"/proc", "/run"} {
		m.setAttributes(ours, 0, unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY})
	}
	for _, folder := range []string{"/dev/shm", "/var/lib", "/var/log"} {
		m.mount("tmpfs", folder, "tmpfs", 0, "")
	}

	// Mounted anew in our cgroup namespace, each hierarchy shows only our subtree.
	m.do("unmount /sys", func() error { return unix.Unmount("/sys", unix.MNT_DETACH) })
	m.mount("sysfs", "/sys", "sysfs", unix.MS_RDONLY, "")
	m.mount("tmpfs", cgroupRoot, "tmpfs", 0, "")
	for _, h := range hierarchies {
		m.do("make a mount point", func() error { return os.Mkdir(h.mountPoint(), 0o755) })
		switch {
		case h.controllers == "":
			m.mount("cgroup2", h.mountPoint(), "cgroup2", 0, "")
		case strings.HasPrefix(h.controllers, "name="):
			m.mount("cgroup", h.mountPoint(), "cgroup", 0, "none,"+h.controllers)
		default:
			m.mount("cgroup", h.mountPoint(), "cgroup", 0, h.controllers)
		}
	}

	for _, folder := range []string{"/proc/sys/vm", "/proc/sys/kernel", "/proc/sys/fs"} {
		m.mount(folder, folder, "", unix.MS_BIND, "")
		m.setAttributes(folder, 0, readOnly)
	}
	for name, value := range kubeletSysctls {
		file := "/run/sysctl-" + filepath.Base(name)
		m.do("write "+file, func() error { return os.WriteFile(file, []byte(value+"\n"), 0o644) })
		m.mount(file, "/proc/sys/"+name, "", unix.MS_BIND, "")
	}

	// The kubelet and containerd pass mounts to containers through these. No peer is outside our namespaces.
	for _, folder := range []string{"/run", "/var/lib"} {
		m.mount("", folder, "", unix.MS_SHARED, "")
	}
	m.do("set the host name", func() error { return unix.Sethostname([]byte(nodeName)) })
	return m.err
}
