// Package cgroup finds the files of the process's own control group, under cgroup v1 or v2.
package cgroup

import (
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
)

const mount = "sys/fs/cgroup"

// Group is the process's cgroup for one controller.
type Group struct {
	Folder string // relative to the file system's root
	V2     bool   // the two versions give their files different names
}

// Find returns the process's group for a controller, such as "cpu". root is the file system's root.
func Find(root fs.FS, controller string) (Group, error) {
	memberships, err := fs.ReadFile(root, "proc/self/cgroup")
	if err != nil {
		return Group{}, err
	}
	// Each line is "ID:controllers:path". Those of v1 come before the line of v2, which names no controller.
	for line := range strings.Lines(string(memberships)) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controllers, own, _ := strings.Cut(rest, ":")
		switch {
		case slices.Contains(strings.Split(controllers, ","), controller):
			return Group{Folder: locate(root, path.Join(mount, controller), own)}, nil
		case controllers == "":
			return Group{Folder: locate(root, mount, own), V2: true}, nil
		}
	}
	return Group{}, fmt.Errorf("the process is in no %s cgroup", controller)
}

func locate(root fs.FS, hierarchy, own string) string {
	folder := path.Join(hierarchy, own)
	if _, err := fs.Stat(root, folder); err != nil {
		return hierarchy // a container's own group is mounted at the top
	}
	return folder
}
