package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"syscall"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab/internal/scratch"
)

// setup is a series of system calls that stops at the first error.
type setup struct{ err error }

func (s *setup) do(operation string, call func() error) {
	if s.err != nil {
		return
	}
	if err := call(); err != nil {
		s.err = fmt.Errorf("%s: %w", operation, err)
	}
}

func (s *setup) mkdir(dir string) {
	s.do("mkdir", func() error { return os.MkdirAll(dir, 0o755) })
}

func (s *setup) write(path, text string) {
	s.do("write", func() error { return os.WriteFile(path, []byte(text), 0o644) })
}

func (s *setup) mount(source, target, kind string, flags uintptr, options string) {
	s.do("mount "+target, func() error { return syscall.Mount(source, target, kind, flags, options) })
}

// remount replaces a kernel file system with one that shows the new namespaces.
func (s *setup) remount(target, kind string) {
	s.do("unmount "+target, func() error { return syscall.Unmount(target, syscall.MNT_DETACH) })
	s.mount(kind, target, kind, 0, "")
}

// boot mounts the file systems of a machine in new namespaces, and then execs the supervisor.
func boot(name, disk string, cgroups []string) error {
	runtime.LockOSThread() // The cgroup namespace belongs to this thread until the exec.
	hierarchies, err := scratch.ListHierarchies()
	s := setup{err}
	s.mount("", "/", "", syscall.MS_REC|syscall.MS_PRIVATE, "")
	s.do("set the host name", func() error { return syscall.Sethostname([]byte(name)) })
	for _, dir := range cgroups {
		s.write(filepath.Join(dir, "cgroup.procs"), "0")
	}
	s.do("unshare control groups", func() error { return syscall.Unshare(syscall.CLONE_NEWCGROUP) })
	s.remount("/proc", "proc")
	s.remount("/sys", "sysfs")
	s.mountCgroups(hierarchies)
	s.mountDisk(disk)
	s.maskSysctls()
	s.mount("", "/", "", syscall.MS_REC|syscall.MS_SHARED, "")
	s.do("exec", func() error { return syscall.Exec(os.Args[0], []string{"init", "supervise"}, os.Environ()) })
	return s.err
}

// mountCgroups shows the machine only its own groups, or each kubelet would watch every lab's containers.
func (s *setup) mountCgroups(hierarchies []scratch.Hierarchy) {
	s.mount("tmpfs", scratch.CgroupRoot, "tmpfs", 0, "mode=755")
	for _, h := range hierarchies {
		s.mkdir(h.Mount)
		if h.Controllers != "" {
			s.mount("cgroup", h.Mount, "cgroup", 0, h.Controllers)
			continue
		}
		s.mount("cgroup2", h.Mount, "cgroup2", 0, "")
		s.mkdir(filepath.Join(h.Mount, "init"))
		s.write(filepath.Join(h.Mount, "init", "cgroup.procs"), "0")
	}
}

func (s *setup) mountDisk(disk string) {
	for _, dir := range []string{"/etc", "/usr", "/opt"} {
		upper, work := filepath.Join(disk, dir), filepath.Join(disk, "work", dir)
		s.mkdir(upper)
		s.mkdir(work)
		s.mount("overlay", dir, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,index=off", dir, upper, work))
	}
	// These start empty, so that no file of a Kubernetes installation on the host is visible.
	for dir, source := range map[string]string{"/var": "var", "/etc/kubernetes": "kubernetes", "/etc/cni": "cni"} {
		s.mkdir(dir)
		s.mkdir(filepath.Join(disk, source))
		s.mount(filepath.Join(disk, source), dir, "", syscall.MS_BIND, "")
	}
	s.mount("tmpfs", "/run", "tmpfs", 0, "mode=755")
}

// maskSysctls gives the machine a boot ID, and private copies of the kernel-wide settings that a kubelet writes.
func (s *setup) maskSysctls() {
	id := make([]byte, 16)
	_, _ = rand.Read(id)
	s.mkdir("/run/sysctl")
	for name, value := range map[string]string{
		"kernel/random/boot_id":     fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:]),
		"kernel/keys/root_maxbytes": "25000000",
		"kernel/keys/root_maxkeys":  "1000000",
		"kernel/panic":              "10",
		"kernel/panic_on_oops":      "1",
		"vm/overcommit_memory":      "1",
		"vm/panic_on_oom":           "0",
	} {
		private := filepath.Join("/run/sysctl", filepath.Base(name))
		s.write(private, value+"\n")
		s.mount(private, filepath.Join("/proc/sys", name), "", syscall.MS_BIND, "")
	}
}
