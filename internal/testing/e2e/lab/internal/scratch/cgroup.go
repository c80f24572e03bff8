package scratch

import (
	"os"
	"path/filepath"
	"strings"
)

// CgroupRoot is where the hierarchies are mounted.
const CgroupRoot = "/sys/fs/cgroup"

// Hierarchy is a mounted tree of control groups.
type Hierarchy struct {
	// Mount is its mount point.
	Mount string
	// Controllers are the options that mount it. Version 2 has none.
	Controllers string
	// CurrentGroup is this process's group, relative to Mount.
	CurrentGroup string
}

// ListHierarchies returns the version 1 hierarchies or, if there are none, the unified one.
func ListHierarchies() ([]Hierarchy, error) {
	data, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	var found []Hierarchy
	for line := range strings.Lines(string(data)) {
		if f := strings.SplitN(strings.TrimSpace(line), ":", 3); len(f) == 3 && f[1] != "" {
			found = append(found, Hierarchy{filepath.Join(CgroupRoot, strings.TrimPrefix(f[1], "name=")), f[1], f[2]})
		}
	}
	if found == nil {
		// A version 2 group that has processes cannot delegate controllers, except the root.
		found = []Hierarchy{{Mount: CgroupRoot, CurrentGroup: "/"}}
	}
	return found, nil
}

// MakeCgroup makes a control group that may use all that its parent may.
func MakeCgroup(dir string) error {
	parent := filepath.Dir(dir)
	if controllers, err := os.ReadFile(filepath.Join(parent, "cgroup.controllers")); err == nil {
		enable := "+" + strings.Join(strings.Fields(string(controllers)), " +")
		if err := os.WriteFile(filepath.Join(parent, "cgroup.subtree_control"), []byte(enable), 0); err != nil {
			return err
		}
	}
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
		if value, err := os.ReadFile(filepath.Join(parent, name)); err == nil {
			if err := os.WriteFile(filepath.Join(dir, name), value, 0); err != nil {
				return err
			}
		}
	}
	return nil
}
